"""A command under its keeper: starting it, signalling it, reading its output and learning how it ended."""

import fcntl
import os
import signal
import socket
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from launcher.supervisor.processes import keeper
from launcher.supervisor.processes.output import LineSplitter
from launcher.supervisor.processes.reactor import Reactor

_TAIL_LINES = 30
_READ = 1 << 14  # small, so that a flood of output leaves time for everything else


class Exit(NamedTuple):
    signal: int | None
    code: int | None
    peak_bytes: int = 0
    keeper_died: bool = False

    @classmethod
    def from_status(cls, status: int, peak_bytes: int = 0) -> "Exit":
        if os.WIFSIGNALED(status):
            return cls(os.WTERMSIG(status), None, peak_bytes)
        return cls(None, os.WEXITSTATUS(status), peak_bytes)


def spawn_kept(
    command: Sequence[str], environment: Mapping[str, str], descriptors: Mapping[int, int]
) -> tuple[int, socket.socket, int]:
    """Returns the keeper's pid, the socket to it, and the pipe that carries the command's output."""
    with ExitStack() as theirs, ExitStack() as ours:
        link, far_link = socket.socketpair()
        ours.enter_context(link)
        theirs.enter_context(far_link)
        output, far_output = os.pipe()
        ours.callback(os.close, output)
        theirs.callback(os.close, far_output)
        actions: list[tuple[object, ...]] = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
        for target, source in {1: far_output, 2: far_output, keeper.LINK: far_link.fileno(), **descriptors}.items():
            above_targets = fcntl.fcntl(source, fcntl.F_DUPFD_CLOEXEC, keeper.LINK + 1)
            theirs.callback(os.close, above_targets)
            actions.append((os.POSIX_SPAWN_DUP2, above_targets, target))
        # Not Popen: it reports a child that someone else reaped as having exited with 0.
        arguments = [sys.executable, "-I", "-S", keeper.__file__, *command]
        pid = os.posix_spawn(sys.executable, arguments, environment, file_actions=actions, setsid=True)
        ours.pop_all()
    return pid, link, output


class Process:
    """Raises OSError if the machine cannot start another process."""

    def __init__(
        self,
        reactor: Reactor,
        command: Sequence[str],
        environment: Mapping[str, str],
        descriptors: Mapping[int, int],
        on_lines: Callable[[list[str]], None],
    ) -> None:
        self.pid: int | None = None
        self.exit: Exit | None = None
        self.gone = False  # the whole tree has been reaped
        self.killed_at: float | None = None
        self.tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._reactor, self._on_lines, self._lines = reactor, on_lines, LineSplitter()
        self._keeper, self._link, self._output = spawn_kept(command, environment, descriptors)
        self._link.setblocking(False)
        os.set_blocking(self._output, False)
        reactor.watch(self._link.fileno(), self._read_link)
        reactor.watch(self._output, self._read_output)
        reactor.on_reaped[self._keeper] = self._keeper_ended

    def send_signal(self, number: int) -> None:
        """Through the keeper, which alone knows that the pid has not been reused."""
        with suppress(OSError):
            self._link.send(bytes([number]), socket.MSG_NOSIGNAL)

    def kill(self) -> None:
        """Kills the whole tree, the same way as the launcher's death would."""
        if self.killed_at is None:
            self.killed_at = self._reactor.now
        if self.gone:
            return
        with suppress(OSError):
            self._link.shutdown(socket.SHUT_WR)
        os.kill(self._keeper, signal.SIGCONT)

    def read_all_output(self) -> None:
        if not self.gone:
            for _ in range(8):  # more than a pipe holds, yet an end if a descendant keeps writing
                if not self._read_output():
                    break
            self._emit(self._lines.flush())

    def _read_output(self) -> bool:
        try:
            data = os.read(self._output, _READ)
        except BlockingIOError:
            return False
        if not data:
            self._reactor.unwatch(self._output)
        self._emit(self._lines.feed(data))
        return bool(data)

    def _emit(self, lines: list[str]) -> None:
        self.tail.extend(lines)
        self._on_lines(lines)

    def _read_link(self) -> None:
        try:
            data = self._link.recv(4096)  # the keeper's lines are short, and each is one write
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        if not data:
            self._reactor.unwatch(self._link.fileno())
        for word, *numbers in map(bytes.split, data.splitlines()):
            if word == b"pid":
                self.pid = int(numbers[0])
            else:
                self.exit = Exit.from_status(int(numbers[0]), int(numbers[1]) * 1024)

    def _keeper_ended(self, status: int) -> None:
        for _ in range(2):  # a reset connection is reported once, before what is still to be read
            self._read_link()
        self.read_all_output()
        if status:  # the command died with its keeper, and this takes the descendants that stayed in the group
            with suppress(OSError):
                os.killpg(self._keeper, signal.SIGKILL)
        self.exit = self.exit or Exit.from_status(status)._replace(keeper_died=True)
        self.gone = True
        for descriptor in (self._link.fileno(), self._output):
            self._reactor.unwatch(descriptor)
        self._link.close()
        os.close(self._output)
