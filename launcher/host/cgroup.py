"""This process's limits and out-of-memory counts, under cgroup v1 or v2."""

from pathlib import Path

_UNLIMITED = 1 << 60  # Version 1 writes "no limit" as a number above this.


class Cgroups:
    """Where two files are named for one figure, the first is that of version 2 and the second that of version 1."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        # Each list has this process's own folder first, and then its ancestors, whose limits bind it too.
        self._memory_folders = self._folders("memory")
        self._cpu_folders = self._folders("cpu")

    def cpu_quota(self) -> float | None:
        """The quota is in cores."""
        quotas = []
        for folder in self._cpu_folders:
            words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
            if len(words) == 2 and words[0].isdigit():
                quota, period = words
                quotas.append(int(quota) / int(period))
        return min(quotas, default=None)

    def memory_limit(self) -> int | None:
        limits = []
        for folder in self._memory_folders:
            limit = _first_number(folder / "memory.max", folder / "memory.limit_in_bytes")
            if limit is not None and limit < _UNLIMITED:
                limits.append(limit)
        return min(limits, default=None)

    def memory_used(self) -> int | None:
        """Without the cached files that the kernel would drop first, as container tools count it."""
        used = _first_number(*self._own_memory_files("memory.current", "memory.usage_in_bytes"))
        if used is None:
            return None
        words = _words(*self._own_memory_files("memory.stat"))
        statistics = dict(zip(words[::2], words[1::2], strict=False))
        idle_files = int(statistics.get("total_inactive_file") or statistics.get("inactive_file") or 0)
        return max(used - idle_files, 0)

    def memory_peak(self) -> int | None:
        return _first_number(*self._own_memory_files("memory.peak", "memory.max_usage_in_bytes"))

    def oom_kills(self) -> int:
        """Counts the processes of this cgroup, or else of the machine, that the kernel killed for memory."""
        for path in [*self._own_memory_files("memory.events", "memory.oom_control"), self._root / "proc/vmstat"]:
            words = _words(path)
            if "oom_kill" in words:
                return int(words[words.index("oom_kill") + 1])
        return 0

    def _own_memory_files(self, *names: str) -> list[Path]:
        if not self._memory_folders:
            return []
        return [self._memory_folders[0] / name for name in names]

    def _folders(self, controller: str) -> list[Path]:
        membership = self._membership(controller)
        if not membership:
            return []
        mount, path = membership
        own = mount / path.lstrip("/")
        # A container without its own cgroup namespace sees the host's path, but has its folder as the mount.
        return [folder for folder in (own, *own.parents) if folder.is_relative_to(mount) and folder.is_dir()]

    def _membership(self, controller: str) -> tuple[Path, str] | None:
        """Where a controller is mounted, and this process's path in it. On a host with both versions, 1 has it."""
        base = self._root / "sys/fs/cgroup"
        in_version_2 = None
        for line in _text(self._root / "proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                return base / controller, path
            if not controllers:
                in_version_2 = (base, path)
        return in_version_2


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _words(*paths: Path) -> list[str]:
    return [word for path in paths for word in _text(path).split()]


def _first_number(*paths: Path) -> int | None:
    return next((int(word) for word in _words(*paths) if word.isdigit()), None)
