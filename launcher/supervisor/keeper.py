"""Runs one command, and sees to it that neither the command nor any descendant outlives the launcher.

The parent-death signal and process groups both miss grandchildren. So each child gets this small parent: a
subreaper in its own session, which kills its whole tree once the command ends or the launcher's socket closes.
On that socket it takes signal numbers, a byte each, and says `pid N`, then `exit STATUS PEAK_KB`.

With the arguments `--foreign FOLDER` first, the command starts in that folder and with every signal at its default.

It runs as a script under `python -I -S`, and imports next to nothing, to stay small and quick.

A launcher of version 0.1.0 that was started before an upgrade still runs this file by its path. So the path, the
arguments and the lines on the socket must stay as they are, or that launcher could not learn that it is out of date.
"""

import contextlib
import ctypes
import os
import resource
import select
import signal
import sys

LAUNCHER_SOCKET = 7  # the descriptors below it are the command's
WORKER_FLAG = "--foreign"
OPEN_FILES_VARIABLE = "SHARDKEEPER_OPEN_FILES"  # if it is set, the command's soft limit on open files
PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36

_IGNORED_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_EXIT_CANNOT_RUN = 127
_KILL_AGAIN_AFTER = 0.1  # a descendant may fork while the tree is being killed


def prctl(option: int, value: int) -> None:
    arguments = map(ctypes.c_ulong, (value, 0, 0, 0))
    if ctypes.CDLL(None, use_errno=True).prctl(option, *arguments):
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def _say(line: str) -> None:
    with contextlib.suppress(OSError):
        os.write(LAUNCHER_SOCKET, f"{line}\n".encode())


def _start(command: list[str]) -> int:
    keeper = os.getpid()
    if pid := os.fork():
        return pid
    try:
        os.close(LAUNCHER_SOCKET)
        prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if command[0] == WORKER_FLAG:
            _, folder, *command = command
            for number in (*_IGNORED_SIGNALS, *_IGNORED_BY_PYTHON):
                signal.signal(number, signal.SIG_DFL)
            os.chdir(folder)
        if open_files := os.environ.pop(OPEN_FILES_VARIABLE, None):
            _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(int(open_files), hard), hard))
        if os.getppid() == keeper:  # otherwise the keeper died before the parent-death signal was set
            os.execvp(command[0], command)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr, flush=True)
    finally:
        os._exit(_EXIT_CANNOT_RUN)


def _parent_of(pid: int) -> int:
    with open(f"/proc/{pid}/stat", "rb") as stat:
        after_name = stat.read().rpartition(b")")[2]
    return int(after_name.split()[1])


def _descendants() -> list[int]:
    if os.readlink("/proc/self") != str(os.getpid()):
        return []  # this /proc belongs to another pid namespace, where these numbers mean other processes
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        pid = int(name)
        with contextlib.suppress(OSError, IndexError):
            children.setdefault(_parent_of(pid), []).append(pid)
    found = children.pop(os.getpid(), [])
    for pid in found:  # the list grows as it is walked
        found.extend(children.pop(pid, []))
    return found


class _Keeper:
    def __init__(self, child: int) -> None:
        self._child: int | None = child  # None once it is reaped, since its pid may then be reused
        self._ending = False
        self._wake, waker = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def run(self) -> None:
        """Returns when no descendant is left."""
        while self._reap():
            if self._ending:
                self._kill_tree()
                ready, _, _ = select.select([self._wake], [], [], _KILL_AGAIN_AFTER)
            else:
                ready, _, _ = select.select([self._wake, LAUNCHER_SOCKET], [], [])
            if self._wake in ready:
                os.read(self._wake, 4096)
            if LAUNCHER_SOCKET in ready and self._child:
                self._forward_signals(self._child)

    def _reap(self) -> bool:
        """Returns whether any child is left."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            if pid == self._child:
                _say(f"exit {status} {usage.ru_maxrss}")
                self._child = None
                self._ending = True

    def _kill_tree(self) -> None:
        for pid in filter(None, [self._child, *_descendants()]):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)

    def _forward_signals(self, child: int) -> None:
        try:
            numbers = os.read(LAUNCHER_SOCKET, 64)
        except OSError:
            numbers = b""
        if not numbers:  # the launcher has closed its end, or has died
            self._ending = True
        for number in numbers:
            os.kill(child, number)


def main(command: list[str]) -> None:
    os.closerange(LAUNCHER_SOCKET + 1, 1 << 16)
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    prctl(PR_SET_PDEATHSIG, signal.SIGCONT)  # a stopped keeper must still wake to clean up
    for number in _IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    child = _start(command)
    _say(f"pid {child}")
    os.closerange(3, LAUNCHER_SOCKET)
    _Keeper(child).run()


if __name__ == "__main__":
    main(sys.argv[1:])
