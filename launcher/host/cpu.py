"""The CPU's name, its flags, and how many cores this process may use."""

import os
from contextlib import suppress
from pathlib import Path

from launcher.host.cgroup import Cgroups


def describe() -> tuple[str, list[str]]:
    """The model name and flags, as the kernel, and so a hypervisor, presents them."""
    fields: dict[str, str] = {}
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in iter(lines.readline, ""):
            if not line.strip():
                break
            key, _, value = line.partition(":")
            fields[key.strip()] = value.strip()
    return fields.get("model name", "unknown"), (fields.get("flags") or fields.get("Features", "")).split()


def usable_cores(cgroups: Cgroups) -> int:
    """Physical cores within the affinity mask and the quota. Threads beyond either only wait for each other."""
    cores = set()
    for cpu in os.sched_getaffinity(0):
        try:
            cores.add(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text())
        except OSError:
            cores.add(str(cpu))
    return max(1, int(min(len(cores), cgroups.cpu_quota() or len(cores))))
