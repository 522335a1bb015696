"""What the kernel knows about a stuck or dead process."""

import os
import signal
from collections import Counter, deque
from contextlib import suppress
from pathlib import Path

import psutil

from launcher import wording
from launcher.host import cpu
from launcher.host.cgroup import Cgroups

_STATES = {
    "R": "running",
    "S": "sleeping",
    "D": "in uninterruptible sleep",
    "T": "stopped",
    "t": "stopped by a debugger",
    "Z": "dead",
}
_OOM_MEMORY = 10.0  # seconds; a large process takes a while to die after the kernel has counted it


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _stat(folder: Path) -> tuple[str, list[str]]:
    """A task's name, and its stat fields from the third (the state) on."""
    head, _, rest = (folder / "stat").read_text(errors="replace").rpartition(")")
    return head.partition("(")[2], rest.split()


def is_stopped(pid: int | None) -> bool:
    with suppress(OSError, IndexError):
        return _stat(Path(f"/proc/{pid}"))[1][0] in "Tt"
    return False


def threads(pid: int | None) -> str:
    """Each thread's state and the kernel function that it waits in, alike ones counted together."""
    seen: Counter[str] = Counter()
    with suppress(OSError):
        for task in sorted(Path(f"/proc/{pid}/task").iterdir(), key=lambda task: task.name != str(pid)):
            with suppress(OSError, IndexError):
                name, fields = _stat(task)
                where = ""
                with suppress(OSError):
                    where = (task / "wchan").read_text().removeprefix("0")
                name = "main thread" if task.name == str(pid) else name
                seen[f"{name} {_STATES.get(fields[0], fields[0])}" + (f" in {where}" if where else "")] += 1
    return "; ".join(text if count == 1 else f"{count} x {text}" for text, count in seen.items()) or "no threads"


def descendants(pid: int | None) -> list[str]:
    """First those that died and that nobody has waited for: often the cause of a parent's endless wait."""
    found, living = [], []
    for child in _tree(pid)[1:]:
        with suppress(OSError, IndexError):
            name, fields = _stat(Path(f"/proc/{child.pid}"))
            if fields[0] == "Z":
                code = os.waitstatus_to_exitcode(int(fields[49]))
                end = f"was killed by {signal_name(-code)}" if code < 0 else f"exited with code {code}"
                found.append(f"its descendant {child.pid} ({name}) {end} and is an unreaped zombie")
            else:
                living.append(f"its descendant {child.pid} ({name}): {threads(child.pid)}")
    return found[:20] + living[:10]


def bytes_moved(pid: int | None) -> int:
    """What a process and its descendants have read and written, mapped files included."""
    total = 0
    for each in _tree(pid):
        with suppress(psutil.Error, ValueError):
            counts = each.io_counters()
            total += counts.read_chars + counts.write_chars + counts.read_bytes
    return total


def interpreters(pid: int | None) -> list[int]:
    """Those among a process and its descendants that run Python."""
    found = []
    for each in _tree(pid):
        with suppress(psutil.Error):
            found += [each.pid] * ("python" in Path(each.exe()).name)
    return found


def _tree(pid: int | None) -> list[psutil.Process]:
    with suppress(psutil.Error):
        if pid:
            root = psutil.Process(pid)
            return [root, *root.children(recursive=True)]
    return []


def main_thread_activity(pid: int | None) -> object:
    """A value that changes whenever the main thread has run."""
    with suppress(OSError, IndexError):
        task = Path(f"/proc/{pid}/task/{pid}")
        return _stat(task)[1][11:13], (task / "status").read_text(errors="replace").partition("voluntary_ctxt")[2]
    return None


def processor() -> str:
    model, flags = cpu.describe()
    relevant = [flag for flag in flags if flag.startswith(("sse", "ssse", "avx", "fma", "f16c", "amx", "asimd", "sve"))]
    return f"CPU {model}{', in a virtual machine' if 'hypervisor' in flags else ''}; flags: {' '.join(relevant)}"


class OomWatch:
    """Tells a kill for memory from any other SIGKILL, by the kernel's own counter."""

    def __init__(self, cgroups: Cgroups) -> None:
        self._cgroups = cgroups
        self._count, self._looked_at = cgroups.oom_kills(), 0.0
        self._unclaimed: deque[float] = deque(maxlen=64)

    def observe(self, now: float, interval: float = 1.0) -> None:
        if now - self._looked_at >= interval:
            count = self._cgroups.oom_kills()
            self._unclaimed.extend([now] * min(64, count - self._count))
            self._count, self._looked_at = count, now

    def claim(self, now: float) -> list[str]:
        """The evidence, if the kernel has just killed a process that no incident has accounted for."""
        self.observe(now, 0)
        if not self._unclaimed or now - self._unclaimed.pop() > _OOM_MEMORY:
            return []
        limit, peak = self._cgroups.memory_limit(), self._cgroups.memory_peak()
        scope = f"the cgroup's limit is {wording.size(limit)}" if limit else "no cgroup limit is set"
        return [
            f"the kernel's oom_kill counter rose to {self._count}",
            scope + (f", and its peak was {wording.size(peak)}" if peak else ""),
        ]
