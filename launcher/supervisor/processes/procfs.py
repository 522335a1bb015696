"""What the kernel knows about a running or stuck process. Any of it may be missing, since a process can end."""

import os
import signal
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_STATES = {
    "R": "running",
    "S": "sleeping",
    "D": "in uninterruptible sleep",
    "T": "stopped",
    "t": "stopped by a debugger",
    "Z": "dead",
}
_LISTENING = "0A"  # a state in /proc/net/tcp
_MOST_ZOMBIES = 20
_MOST_LIVING = 10


class _Stat(NamedTuple):
    name: str
    fields: list[str]  # those of proc_pid_stat(5), from the third on

    @classmethod
    def read(cls, task: Path) -> "_Stat":
        head, _, rest = (task / "stat").read_text(errors="replace").rpartition(")")
        return cls(head.partition("(")[2], rest.split())

    @property
    def state(self) -> str:
        return self.fields[0]

    @property
    def cpu_times(self) -> list[str]:
        return self.fields[11:13]

    @property
    def wait_status(self) -> int:
        return int(self.fields[49])


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def is_stopped(pid: int | None) -> bool:
    with suppress(OSError, IndexError):
        return _Stat.read(Path(f"/proc/{pid}")).state in "Tt"
    return False


def describe_threads(pid: int | None) -> str:
    """Each thread's state and the kernel function that it waits in. The main thread comes first."""
    alike: Counter[str] = Counter()
    with suppress(OSError):
        tasks = sorted(Path(f"/proc/{pid}/task").iterdir(), key=lambda task: task.name != str(pid))
        for task in tasks:
            with suppress(OSError, IndexError):
                alike[_describe_thread(task, is_main=task.name == str(pid))] += 1
    parts = [text if count == 1 else f"{count} x {text}" for text, count in alike.items()]
    return "; ".join(parts) or "no threads"


def _describe_thread(task: Path, *, is_main: bool) -> str:
    stat = _Stat.read(task)
    name = "main thread" if is_main else stat.name
    text = f"{name} {_STATES.get(stat.state, stat.state)}"
    with suppress(OSError):
        if function := (task / "wchan").read_text().removeprefix("0"):
            text += f" in {function}"
    return text


def describe_descendants(pid: int | None) -> list[str]:
    """Zombies come first, since one is often the cause of its parent's endless wait."""
    zombies = []
    living = []
    for descendant in _tree(pid)[1:]:
        with suppress(OSError, IndexError):
            stat = _Stat.read(Path(f"/proc/{descendant.pid}"))
            subject = f"its descendant {descendant.pid} ({stat.name})"
            if stat.state == "Z":
                zombies.append(f"{subject} {_describe_end(stat.wait_status)} and is an unreaped zombie")
            else:
                living.append(f"{subject}: {describe_threads(descendant.pid)}")
    return zombies[:_MOST_ZOMBIES] + living[:_MOST_LIVING]


def _describe_end(wait_status: int) -> str:
    code = os.waitstatus_to_exitcode(wait_status)
    if code < 0:
        return f"was killed by {signal_name(-code)}"
    return f"exited with code {code}"


def bytes_moved(pid: int | None) -> int:
    """What a process and its descendants have read and written, mapped files included."""
    total = 0
    for process in _tree(pid):
        with suppress(psutil.Error, ValueError):
            counts = process.io_counters()
            total += counts.read_chars + counts.write_chars + counts.read_bytes
    return total


def python_pids(pid: int | None) -> list[int]:
    """Those among a process and its descendants that run Python."""
    found = []
    for process in _tree(pid):
        with suppress(psutil.Error):
            if "python" in Path(process.exe()).name:
                found.append(process.pid)
    return found


def listening_sockets(port: int) -> set[int]:
    """The inodes of the TCP sockets that listen on a port, in this network namespace."""
    inodes = set()
    for table in ("tcp", "tcp6"):
        with suppress(OSError):
            for row in Path(f"/proc/net/{table}").read_text().splitlines()[1:]:
                _, address, _, state, *_, inode = row.split()[:10]
                if state == _LISTENING and int(address.rpartition(":")[2], 16) == port:
                    inodes.add(int(inode))
    return inodes


def holds_any_socket(pid: int | None, inodes: Collection[int]) -> bool:
    """Whether a process or one of its descendants has one of these sockets open."""
    wanted = {f"socket:[{inode}]" for inode in inodes}
    for process in _tree(pid):
        with suppress(OSError):
            for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
                with suppress(OSError):
                    if os.readlink(descriptor) in wanted:
                        return True
    return False


def main_thread_activity(pid: int | None) -> object:
    """A value that changes whenever the main thread has run."""
    with suppress(OSError, IndexError):
        task = Path(f"/proc/{pid}/task/{pid}")
        context_switches = (task / "status").read_text(errors="replace").partition("voluntary_ctxt")[2]
        return _Stat.read(task).cpu_times, context_switches
    return None


def _tree(pid: int | None) -> list[psutil.Process]:
    with suppress(psutil.Error):
        if pid:
            root = psutil.Process(pid)
            return [root, *root.children(recursive=True)]
    return []
