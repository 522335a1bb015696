"""Which back ends can run a model on a device, fastest first, and why the others cannot. No torch here."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from shard_kernels.cpu.isa import for_machine


@dataclass(frozen=True)
class Target:
    """The device and the model, as far as they decide between back ends."""

    device: str
    cpu_builds: Collection[str] = ()  # instruction sets that are both built and supported


Requirement = Callable[[Target], str | None]
"""Returns why the target falls short, or None."""


@dataclass(frozen=True)
class Entry:
    implementation: str  # module:class, imported only in a shard
    page_size: int
    requirements: tuple[Requirement, ...] = ()


def _device(kind: str) -> Requirement:
    return lambda target: None if target.device == kind else f"needs device {kind}, found {target.device}"


def _built(target: Target) -> str | None:
    if target.cpu_builds:
        return None
    return "the C++ kernels are not built; install a C++ compiler (g++) and reinstall shardkeeper"


# Fastest first.
BACKENDS = {
    "cpu": Entry("shard_kernels.cpu.backend:CpuBackend", 16, (_device("cpu"), _built)),
    "sdpa": Entry("shard_kernels.sdpa:SdpaBackend", 16),
    "reference": Entry("shard_kernels.reference:ReferenceBackend", 16),
}


def select(target: Target) -> tuple[list[str], dict[str, str]]:
    """The back ends that fit, fastest first, and for each other one the first requirement that it misses."""
    rejected = {}
    for name, entry in BACKENDS.items():
        if reason := next(filter(None, (check(target) for check in entry.requirements)), None):
            rejected[name] = reason
    return [name for name in BACKENDS if name not in rejected], rejected


def supported_instruction_sets(machine: str, cpu_flags: Collection[str]) -> list[str]:
    """Fastest first; always ends with the baseline."""
    return [each.name for each in for_machine(machine) if not each.missing_flags(cpu_flags)]
