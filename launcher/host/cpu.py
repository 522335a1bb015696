"""The CPU's name, its flags, and how many cores this process may use."""

import os
from contextlib import suppress
from pathlib import Path

from launcher.host.cgroup import Cgroups


def describe() -> tuple[str, list[str]]:
    """The model name and flags, as the kernel, and so a hypervisor, presents them."""
    fields: dict[str, str] = {}
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if not line.strip():  # The first processor's entry ends here.
                break
            key, _, value = line.partition(":")
            fields[key.strip()] = value.strip()
    flags = fields.get("flags") or fields.get("Features", "")  # ARM has the second name.
    return fields.get("model name", "unknown"), flags.split()


def usable_cores(cgroups: Cgroups) -> int:
    """Physical cores within the affinity mask and the quota. Threads beyond either only wait for each other."""
    cores = len({_core_of(cpu) for cpu in os.sched_getaffinity(0)})
    quota = cgroups.cpu_quota()
    if quota:
        cores = min(cores, int(quota))
    return max(1, cores)


def _core_of(cpu: int) -> str:
    """A name that the hardware threads of one core share."""
    try:
        return Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)
