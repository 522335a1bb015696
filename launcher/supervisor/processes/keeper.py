"""Runs one command, and sees to it that neither the command nor any descendant outlives the launcher.

The parent-death signal and process groups both miss grandchildren. So each child gets this small parent: a
subreaper in its own session, which kills its whole tree once the command ends or the launcher's socket closes.
On that socket it takes signal numbers, a byte each, and says `pid N`, then `exit STATUS PEAK_KB`.

With the arguments `--foreign FOLDER` first, the command starts in that folder and with every signal at its default.

It runs as a script under `python -I -S`, and imports next to nothing, to stay small and quick.
"""

import contextlib
import ctypes
import os
import select
import signal
import sys

LINK = 7
FOREIGN = "--foreign"
PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36


def prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def _say(line: str) -> None:
    with contextlib.suppress(OSError):
        os.write(LINK, f"{line}\n".encode())


def _start(command: list[str]) -> int:
    keeper = os.getpid()
    if pid := os.fork():
        return pid
    try:
        os.close(LINK)
        prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if command[0] == FOREIGN:
            _, folder, *command = command
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            os.chdir(folder)
        if os.getppid() == keeper:
            os.execvp(command[0], command)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr, flush=True)
    finally:
        os._exit(127)


def _descendants() -> list[int]:
    if os.readlink("/proc/self") != str(os.getpid()):
        return []  # this /proc belongs to another pid namespace, where these numbers mean other processes
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            children.setdefault(int(stat.read().rpartition(b")")[2].split()[1]), []).append(int(name))
    found = children.pop(os.getpid(), [])
    for pid in found:
        found.extend(children.pop(pid, []))
    return found


def main(command: list[str]) -> None:
    os.closerange(LINK + 1, 1 << 16)
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    prctl(PR_SET_PDEATHSIG, signal.SIGCONT)  # a stopped keeper must still wake to clean up
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    child: int | None = _start(command)
    _say(f"pid {child}")
    os.closerange(3, LINK)
    wake, waker = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)

    ending = False
    while True:
        try:
            while (reaped := os.wait4(-1, os.WNOHANG))[0]:
                if reaped[0] == child:
                    _say(f"exit {reaped[1]} {reaped[2].ru_maxrss}")
                    child, ending = None, True
        except ChildProcessError:
            return
        if ending:
            for pid in filter(None, [child, *_descendants()]):
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
        ready = select.select([wake] if ending else [wake, LINK], [], [], 0.1 if ending else None)[0]
        if wake in ready:
            os.read(wake, 4096)
        if LINK in ready and child:
            numbers = b""
            with contextlib.suppress(OSError):
                numbers = os.read(LINK, 64)
            ending = not numbers
            for wanted in numbers:
                os.kill(child, wanted)


if __name__ == "__main__":
    main(sys.argv[1:])
