"""A child that knows nothing of the launcher. The supervisor fills in its progress from what can be seen outside."""

import os
import re
import shutil
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from urllib.parse import urlsplit

from launcher.config.schema import WorkerConfig
from launcher.supervisor.incidents import evidence
from launcher.supervisor.processes import keeper
from launcher.supervisor.processes.child import Child
from launcher.supervisor.processes.process import Process
from launcher.supervisor.processes.reactor import Reactor
from launcher.supervisor.units.ready_url import Probe
from shard_proto.progress import Phase

_CLOCK = re.compile(r"\d+(?::\d\d)+(?:[.,]\d+)?|\d{10}\.?\d*|[\d.]+ ?(?:s/it|it/s|s|seconds)\b")
_REMEMBERED_LINES = 4096
_LOOK_EVERY = 0.25
_MOST_DUMPS = 9
_POLLING_BYTES_PER_SECOND = 64 << 10


class Foreign(Child):
    stack_patience = 5.0

    def __init__(
        self, reactor: Reactor, config: WorkerConfig, environment: Mapping[str, str], stall_timeout: Callable[[], float]
    ) -> None:
        self._config = config
        self._seen: dict[int, None] = {}
        self._looked_at, self._bytes = reactor.now, 0
        self._activity: object = None
        path = urlsplit(config.ready_url or "").path
        self._probes_echo = "\n" if not config.ready_url else path if len(path) > 1 else "GET / "
        self._spy: Process | None = None
        super().__init__(reactor, "worker", config.cwd, environment)
        self.more_tags["worker"] = config.name
        self._probe = Probe(config.ready_url, lambda: min(2.0, stall_timeout() / 4)) if config.ready_url else None

    @property
    def unchecked(self) -> bool:
        """Whether nothing says how it shows that it works."""
        return not (self._config.ready_log or self._config.ready_url)

    @property
    def probe_evidence(self) -> list[str]:
        return [f"ready_url: {self._probe.last_error}"] if self._probe else []

    def observe(self) -> None:
        if self._probe and self._probe.has_answered():
            self._become_ready()
            self.progress.advance()
        elif self.unchecked and self.process.pid:
            self._become_ready()
        if (elapsed := self._reactor.now - self._looked_at) >= _LOOK_EVERY * (1 + self.ready):
            self._looked_at = self._reactor.now
            if self._shows_life(elapsed):
                self.progress.advance()
        super().observe()

    def ask_for_stacks(self) -> None:
        """Never by a signal, which could mean anything to it."""
        os.ftruncate(self._stacks, 0)
        os.lseek(self._stacks, 0, os.SEEK_SET)
        if not (spy := shutil.which("py-spy") or shutil.which("py-spy", path=os.path.dirname(sys.executable))):
            os.write(self._stacks, b"(install py-spy to see a worker's Python stacks)")
            return
        if not (pids := evidence.interpreters(self.process.pid)[:_MOST_DUMPS]):
            os.write(self._stacks, b"(none of its processes runs Python)")
            return
        self._end_spy()
        # One by one, since py-spy's own walk of the tree ends at the first zombie.
        script = 'for pid; do "$0" dump --nonblocking --full-filenames --pid "$pid"; done'
        command = ["/bin/sh", "-c", script, spy, *map(str, pids)]
        with suppress(OSError):
            self._spy = Process(self._reactor, command, {}, {1: self._stacks, 2: self._stacks}, lambda _: None)

    def stacks(self) -> str:
        is_writing = self._spy and not self._spy.exit
        # py-spy's heading quotes the arguments, which may hold secrets.
        return "" if is_writing else re.sub(r"(?ms)^(Process \d+):.*?(?=^Python v|\Z)", r"\1: ", super().stacks())

    def close(self) -> None:
        self._end_spy()
        if self._probe:
            self._probe.stop()
        super().close()

    def _end_spy(self) -> None:
        if self._spy:
            self._spy.kill()

    def _spawn(self, entry: str, descriptors: Mapping[int, int]) -> Process:
        command = [keeper.FOREIGN, entry, *self._config.command]
        return Process(self._reactor, command, self.environment, {}, self._take_lines)

    def _become_ready(self) -> None:
        if not self.ready:
            self.ready = True
            self.progress.enter(Phase.SERVING)

    def _shows_life(self, elapsed: float) -> bool:
        pid = self.process.pid
        if not self.ready:
            before, self._bytes = self._bytes, evidence.bytes_moved(pid)
            return self._bytes - before > _POLLING_BYTES_PER_SECOND * elapsed
        if self.unchecked:
            earlier, self._activity = self._activity, evidence.main_thread_activity(pid)
            return earlier != self._activity
        return not self._probe and not evidence.is_stopped(pid)

    def _take_lines(self, lines: list[str]) -> None:
        super()._take_lines(lines)
        if not self.ready and (pattern := self._config.ready_log) and any(re.search(pattern, each) for each in lines):
            self._become_ready()
        if self.ready and not self.unchecked:
            return
        # A line that it has printed before, but for the time, is only a polling thread's. Nor do our own probes count.
        for line in (each for each in lines[-20:] if self._probes_echo not in each):
            if (key := hash(_CLOCK.sub("", line))) not in self._seen:
                self._seen[key] = None
                self.progress.advance()
        while len(self._seen) > _REMEMBERED_LINES:
            del self._seen[next(iter(self._seen))]
