"""A command under its keeper: starting it, signalling it, reading its output and learning how it ended."""

import fcntl
import os
import signal
import socket
import sys
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from launcher.supervisor import keeper
from launcher.supervisor.processes import procfs
from launcher.supervisor.processes.output import LineSplitter
from launcher.supervisor.processes.reactor import Reactor
from launcher.supervisor.processes.snapshot import take_snapshot

_TAIL_LINES = 30
_READ_BYTES = 1 << 14  # small, so that a flood of output leaves time for everything else
_READS_TO_EMPTY_A_PIPE = 8  # enough for a full pipe, but finite in case a descendant keeps writing


class Command(NamedTuple):
    arguments: Sequence[str]
    environment: Mapping[str, str]
    descriptors: Mapping[int, int]  # the number that the process sees, and the descriptor of ours that it gets there


class Exit(NamedTuple):
    """Exactly one of `signal` and `code` is set."""

    signal: int | None
    code: int | None
    peak_bytes: int = 0
    keeper_died: bool = False

    @classmethod
    def from_status(cls, status: int, peak_bytes: int = 0) -> "Exit":
        if os.WIFSIGNALED(status):
            return cls(os.WTERMSIG(status), None, peak_bytes)
        return cls(None, os.WEXITSTATUS(status), peak_bytes)


def spawn_under_keeper(
    command: Sequence[str], environment: Mapping[str, str], descriptors: Mapping[int, int]
) -> tuple[int, socket.socket, int]:
    """Returns the keeper's pid, the socket to it, and the pipe that carries the command's output."""
    with ExitStack() as close_always, ExitStack() as close_on_error:
        near_socket, far_socket = socket.socketpair()
        close_on_error.enter_context(near_socket)
        close_always.enter_context(far_socket)
        output, far_output = os.pipe()
        close_on_error.callback(os.close, output)
        close_always.callback(os.close, far_output)

        inherited = {1: far_output, 2: far_output, keeper.LAUNCHER_SOCKET: far_socket.fileno(), **descriptors}
        actions: list[tuple[object, ...]] = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
        for target, source in inherited.items():
            # A source whose number is also a target would be overwritten before its turn.
            above_targets = fcntl.fcntl(source, fcntl.F_DUPFD_CLOEXEC, keeper.LAUNCHER_SOCKET + 1)
            close_always.callback(os.close, above_targets)
            actions.append((os.POSIX_SPAWN_DUP2, above_targets, target))

        # Not Popen: it reports a child that someone else reaped as having exited with 0.
        arguments = [sys.executable, "-I", "-S", take_snapshot().keeper, *command]
        pid = os.posix_spawn(sys.executable, arguments, environment, file_actions=actions, setsid=True)
        close_on_error.pop_all()
    return pid, near_socket, output


class Process:
    """All that the supervisor does to a process, or learns of it from the kernel, passes through here.

    Creating one raises OSError if the machine cannot start another process.
    """

    def __init__(self, reactor: Reactor, command: Command, on_lines: Callable[[list[str]], None]) -> None:
        self.pid: int | None = None  # of the command, once its keeper has told it
        self.exit: Exit | None = None  # how the command ended; its descendants may still be there
        self.gone = False  # whether the whole tree has been reaped
        self.killed_at: float | None = None
        self.tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._reactor = reactor
        self._on_lines = on_lines
        self._splitter = LineSplitter()
        self._keeper_pid, self._keeper_socket, self._output = spawn_under_keeper(*command)
        self._keeper_socket.setblocking(False)
        os.set_blocking(self._output, False)
        reactor.watch(self._keeper_socket.fileno(), self._read_keeper)
        reactor.watch(self._output, self._read_output)
        reactor.on_reaped[self._keeper_pid] = self._handle_keeper_exit

    def send_signal(self, number: int) -> None:
        """Through the keeper, which alone knows that the pid has not been reused."""
        with suppress(OSError):
            self._keeper_socket.send(bytes([number]), socket.MSG_NOSIGNAL)

    def kill(self) -> None:
        """Kills the whole tree, the same way as the launcher's death would."""
        if self.killed_at is None:
            self.killed_at = self._reactor.clock.now
        if self.gone:
            return
        with suppress(OSError):
            self._keeper_socket.shutdown(socket.SHUT_WR)
        os.kill(self._keeper_pid, signal.SIGCONT)

    def read_all_output(self) -> None:
        if self.gone:
            return
        for _ in range(_READS_TO_EMPTY_A_PIPE):
            if not self._read_output():
                break
        self._emit(self._splitter.flush())

    def is_stopped(self) -> bool:
        return procfs.is_stopped(self.pid)

    def describe(self) -> list[str]:
        """What its threads and its descendants are doing, as evidence of a stall."""
        return [procfs.describe_threads(self.pid), *procfs.describe_descendants(self.pid)]

    def bytes_moved(self) -> int:
        return procfs.bytes_moved(self.pid)

    def main_thread_activity(self) -> object:
        return procfs.main_thread_activity(self.pid)

    def holds_any_socket(self, inodes: Collection[int]) -> bool:
        return procfs.holds_any_socket(self.pid, inodes)

    def python_pids(self) -> list[int]:
        return procfs.python_pids(self.pid)

    def _read_output(self) -> bool:
        """Returns whether there was any."""
        try:
            data = os.read(self._output, _READ_BYTES)
        except BlockingIOError:
            return False
        if not data:
            self._reactor.unwatch(self._output)
        self._emit(self._splitter.feed(data))
        return bool(data)

    def _emit(self, lines: list[str]) -> None:
        self.tail.extend(lines)
        self._on_lines(lines)

    def _read_keeper(self) -> None:
        try:
            data = self._keeper_socket.recv(4096)  # the keeper's lines are short, and each is one write
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        if not data:
            self._reactor.unwatch(self._keeper_socket.fileno())
        for line in data.splitlines():
            match line.split():
                case [b"pid", pid]:
                    self.pid = int(pid)
                case [b"exit", status, peak_kilobytes]:
                    self.exit = Exit.from_status(int(status), int(peak_kilobytes) * 1024)

    def _handle_keeper_exit(self, status: int) -> None:
        for _ in range(2):  # a reset connection is reported once, before what is still to be read
            self._read_keeper()
        self.read_all_output()
        if status:  # the command died with its keeper, and this takes the descendants that stayed in the group
            with suppress(OSError):
                os.killpg(self._keeper_pid, signal.SIGKILL)
        if self.exit is None:
            self.exit = Exit.from_status(status)._replace(keeper_died=True)
        self.gone = True
        self._reactor.unwatch(self._keeper_socket.fileno())
        self._reactor.unwatch(self._output)
        self._keeper_socket.close()
        os.close(self._output)


Spawn = Callable[[Reactor, Command, Callable[[list[str]], None]], Process]
"""A way to start a process. `Process` itself is the real one."""
