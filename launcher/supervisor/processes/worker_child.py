"""A child that knows nothing of the launcher. The supervisor fills in its progress from what can be seen outside.

Until a worker is ready, its progress is new output, or more I/O than polling takes. After that it is:

- with `ready_url`, an answer from that URL;
- with only `ready_log`, not being stopped;
- with neither, new output, or any activity of its main thread.
"""

import os
import re
import shutil
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from urllib.parse import urlsplit

from launcher.config.schema import WorkerConfig
from launcher.supervisor import keeper
from launcher.supervisor.processes.child import Child
from launcher.supervisor.processes.process import Command, Process, Spawn
from launcher.supervisor.processes.reactor import Reactor
from launcher.supervisor.processes.ready_url import ReadyUrlPoller
from shard_proto.progress import Phase

_TIME_IN_A_LINE = re.compile(r"\d+(?::\d\d)+(?:[.,]\d+)?|\d{10}\.?\d*|[\d.]+ ?(?:s/it|it/s|s|seconds)\b")
_ARGUMENTS_IN_A_DUMP = re.compile(r"(?ms)^(Process \d+):.*?(?=^Python v|\Z)")
_REMEMBERED_LINES = 4096
_LINES_COMPARED_PER_READ = 20
_LOOK_EVERY_WHILE_STARTING = 0.25
_LOOK_EVERY_WHEN_READY = 0.5
_LONGEST_POLL_INTERVAL = 2.0
_POLLS_PER_STALL_TIMEOUT = 4
_POLLING_BYTES_PER_SECOND = 64 << 10
_MOST_DUMPS = 9


class WorkerChild(Child):
    stack_timeout = 5.0
    inherits_descriptors = False

    def __init__(
        self,
        reactor: Reactor,
        spawn: Spawn,
        config: WorkerConfig,
        environment: Mapping[str, str],
        stall_timeout: Callable[[], float],
    ) -> None:
        self._config = config
        self._spawn = spawn
        self._stall_timeout = stall_timeout
        self._seen_lines: dict[int, None] = {}  # their hashes, oldest first
        self._py_spy: Process | None = None

        # What the kernel said at the last look.
        self._looked_at = reactor.clock.now
        self._bytes_moved = 0
        self._main_thread_activity: object = None

        super().__init__(reactor, spawn, "worker", [keeper.WORKER_FLAG, config.cwd, *config.command], environment)
        self.more_tags["worker"] = config.name
        self._poller: ReadyUrlPoller | None = None
        if config.ready_url:
            self._poller = ReadyUrlPoller(config.ready_url, self._poll_interval, self.process.holds_any_socket)

    @property
    def has_ready_check(self) -> bool:
        """Whether the config says how it shows that it works."""
        return bool(self._config.ready_log or self._config.ready_url)

    @property
    def ready_url_evidence(self) -> list[str]:
        return [f"ready_url: {self._poller.last_error}"] if self._poller else []

    def observe(self) -> None:
        if self._poller and self._poller.has_answered():
            self._become_ready()
            self.progress.advance()
        elif not self.has_ready_check and self.process.pid:
            self._become_ready()
        elapsed = self._clock.now - self._looked_at
        look_every = _LOOK_EVERY_WHEN_READY if self.ready else _LOOK_EVERY_WHILE_STARTING
        if elapsed >= look_every:
            self._looked_at = self._clock.now
            if self._shows_life(elapsed):
                self.progress.advance()
        super().observe()

    def ask_for_stacks(self) -> None:
        """Uses py-spy, since a signal could mean anything to a worker."""
        os.ftruncate(self._stack_file, 0)
        os.lseek(self._stack_file, 0, os.SEEK_SET)
        py_spy = shutil.which("py-spy") or shutil.which("py-spy", path=os.path.dirname(sys.executable))
        if not py_spy:
            os.write(self._stack_file, b"(install py-spy to see a worker's Python stacks)")
            return
        pids = self.process.python_pids()[:_MOST_DUMPS]
        if not pids:
            os.write(self._stack_file, b"(none of its processes runs Python)")
            return
        self._kill_py_spy()
        # One by one, since py-spy's own walk of the tree ends at the first zombie.
        script = 'for pid; do "$0" dump --nonblocking --full-filenames --pid "$pid"; done'
        arguments = ["/bin/sh", "-c", script, py_spy, *map(str, pids)]
        command = Command(arguments, environment={}, descriptors={1: self._stack_file, 2: self._stack_file})
        with suppress(OSError):
            self._py_spy = self._spawn(self._reactor, command, lambda _: None)

    def stacks(self) -> str:
        if self._py_spy and not self._py_spy.exit:
            return ""
        return _ARGUMENTS_IN_A_DUMP.sub(r"\1: ", super().stacks())  # they may hold secrets

    def close(self) -> None:
        self._kill_py_spy()
        if self._poller:
            self._poller.stop()
        super().close()

    def _kill_py_spy(self) -> None:
        if self._py_spy:
            self._py_spy.kill()

    def _poll_interval(self) -> float:
        return min(_LONGEST_POLL_INTERVAL, self._stall_timeout() / _POLLS_PER_STALL_TIMEOUT)

    def _become_ready(self) -> None:
        if not self.ready:
            self.ready = True
            self.progress.enter(Phase.SERVING)

    def _shows_life(self, elapsed: float) -> bool:
        if not self.ready:
            bytes_before = self._bytes_moved
            self._bytes_moved = self.process.bytes_moved()
            return self._bytes_moved - bytes_before > _POLLING_BYTES_PER_SECOND * elapsed
        if not self.has_ready_check:
            activity_before = self._main_thread_activity
            self._main_thread_activity = self.process.main_thread_activity()
            return self._main_thread_activity != activity_before
        if self._poller:
            return False  # only its answers count
        return not self.process.is_stopped()

    def _handle_output(self, lines: list[str]) -> None:
        super()._handle_output(lines)
        pattern = self._config.ready_log
        if pattern and not self.ready and any(re.search(pattern, line) for line in lines):
            self._become_ready()
        if not (self.ready and self.has_ready_check):
            self._count_new_lines(lines[-_LINES_COMPARED_PER_READ:])

    def _count_new_lines(self, lines: list[str]) -> None:
        """Counts only lines that are new apart from any time in them. A repeated line may come from an idle thread."""
        for line in lines:
            if self._logs_our_request(line):
                continue
            key = hash(_TIME_IN_A_LINE.sub("", line))
            if key not in self._seen_lines:
                self._seen_lines[key] = None
                self.progress.advance()
        while len(self._seen_lines) > _REMEMBERED_LINES:
            oldest = next(iter(self._seen_lines))
            del self._seen_lines[oldest]

    def _logs_our_request(self, line: str) -> bool:
        if not self._config.ready_url:
            return False
        path = urlsplit(self._config.ready_url).path
        request = path if len(path) > 1 else "GET / "
        return request in line
