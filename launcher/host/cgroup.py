"""This process's limits and out-of-memory counts, under cgroup v1 or v2."""

from pathlib import Path

_UNLIMITED = 1 << 60


class Cgroups:
    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._memory, self._cpu = self._hierarchy("memory"), self._hierarchy("cpu")

    def cpu_quota(self) -> float | None:
        """In cores."""
        quotas = []
        for folder in self._cpu:
            words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
            if len(words) == 2 and words[0].isdigit():
                quotas.append(int(words[0]) / int(words[1]))
        return min(quotas, default=None)

    def memory_limit(self) -> int | None:
        limits = (_number(folder / "memory.max", folder / "memory.limit_in_bytes") for folder in self._memory)
        return min((limit for limit in limits if limit is not None and limit < _UNLIMITED), default=None)

    def memory_peak(self) -> int | None:
        own = self._memory[:1]
        return _number(*(folder / name for folder in own for name in ("memory.peak", "memory.max_usage_in_bytes")))

    def oom_kills(self) -> int:
        """Processes of this cgroup that the kernel killed for memory; without a cgroup, those of the machine."""
        own = [folder / name for folder in self._memory[:1] for name in ("memory.events", "memory.oom_control")]
        for path in [*own, self._root / "proc/vmstat"]:
            if "oom_kill" in (words := _words(path)):
                return int(words[words.index("oom_kill") + 1])
        return 0

    def _hierarchy(self, controller: str) -> list[Path]:
        """This process's folder for a controller, then its visible ancestors."""
        base = self._root / "sys/fs/cgroup"
        found: list[tuple[Path, str]] = []
        for line in _text(self._root / "proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                found.insert(0, (base / controller, path))
            elif not controllers:
                found.append((base, path))
        if not found:
            return []
        mount, path = found[0]
        own = mount / path.lstrip("/")
        # A container without its own cgroup namespace sees the host's path, but has its folder as the mount.
        return [folder for folder in (own, *own.parents) if folder.is_relative_to(mount) and folder.is_dir()]


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _words(*paths: Path) -> list[str]:
    return [word for path in paths for word in _text(path).split()]


def _number(*paths: Path) -> int | None:
    return next((int(word) for word in _words(*paths) if word.isdigit()), None)
