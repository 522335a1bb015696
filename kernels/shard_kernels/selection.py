"""Which back ends can run a model on a device, best first, and why the others cannot. No torch here."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from shard_kernels.cpu.isa import for_machine


@dataclass(frozen=True)
class Target:
    """The device and the model, as far as they decide between back ends."""

    device: str
    cpu_builds: Collection[str] = ()  # instruction sets that are both built and supported
    capability: tuple[int, int] = (0, 0)
    dtype: str = "float32"
    head_dim: int = 64  # the largest; of latent attention, that of a cached key
    softcap: bool = False
    sinks: bool = False
    latent: bool = False
    sees_ahead: bool = False
    torch_version: tuple[int, ...] = (0, 0)
    triton_problem: str | None = None


Requirement = Callable[[Target], str | None]
"""Returns why the target falls short, or None."""


@dataclass(frozen=True)
class BackendEntry:
    implementation: str  # module:class, imported only in a shard
    page_size: int  # tokens in a page of its cache
    requirements: tuple[Requirement, ...] = ()
    is_paged: bool = False  # whether it is a `PagedBackend`, which CUDA graphs and the fused Triton operations need


def _device(kind: str) -> Requirement:
    return lambda target: None if target.device == kind else f"needs device {kind}, found {target.device}"


def _cpu_kernels_built(target: Target) -> str | None:
    if target.cpu_builds:
        return None
    return "needs the C++ kernels, which are not built; install a C++ compiler (g++) and reinstall shardkeeper"


def _ampere(target: Target) -> str | None:
    found = ".".join(map(str, target.capability))
    return None if target.capability >= (8, 0) else f"needs compute capability 8.0, found {found}"


def _sixteen_bits(target: Target) -> str | None:
    return None if target.dtype != "float32" else "needs float16 or bfloat16, found float32"


def _head_size(target: Target, largest: int) -> str | None:
    if target.head_dim <= largest and target.head_dim % 8 == 0:
        return None
    return f"needs a head size that is a multiple of 8 and at most {largest}, found {target.head_dim}"


def _triton_head_size(target: Target) -> str | None:
    return _head_size(target, 576 if target.latent else 512)


def _flash_attention(target: Target) -> str | None:
    if target.latent:
        return "cannot read values from the keys, as this model's latent attention does"
    if problem := _head_size(target, 256):
        return problem
    if target.softcap:
        return "cannot cap attention scores, as this model does"
    if target.sinks:
        return "cannot add attention sinks, as this model does"
    if target.sees_ahead:
        return "cannot let an image's tokens see each other, as this model does"
    return None


def _paged_varlen(target: Target) -> str | None:
    found = ".".join(map(str, target.torch_version))
    return None if target.torch_version >= (2, 13) else f"needs the paged attention of torch 2.13, found {found}"


def _triton(target: Target) -> str | None:
    return target.triton_problem


_MODERN_GPU = (_device("cuda"), _ampere, _sixteen_bits)

FUSED_OPS = "shard_kernels.triton.fused:FusedOps"  # by name, since Triton may not be installed

# Every back end, best first. A new one is entered here, and in the choices of shards.backend in
# launcher/config/schema.py.
# FlashAttention 2 comes second because it needs torch 2.13, and pages so large that a small card holds few requests.
BACKENDS = {
    "triton": BackendEntry(
        "shard_kernels.triton.backend:TritonBackend", 16, (*_MODERN_GPU, _triton_head_size, _triton), is_paged=True
    ),
    "flash": BackendEntry(
        "shard_kernels.flash:FlashBackend", 256, (*_MODERN_GPU, _flash_attention, _paged_varlen), is_paged=True
    ),
    "cpu": BackendEntry("shard_kernels.cpu.backend:CpuBackend", 16, (_device("cpu"), _cpu_kernels_built)),
    "sdpa": BackendEntry("shard_kernels.sdpa:SdpaBackend", 16),
    "reference": BackendEntry("shard_kernels.reference:ReferenceBackend", 16),
}


def select(target: Target) -> tuple[list[str], dict[str, str]]:
    """The back ends that fit, best first, and for each other one the first requirement that it misses."""
    rejected = {}
    for name, entry in BACKENDS.items():
        for requirement in entry.requirements:
            if reason := requirement(target):
                rejected[name] = reason
                break
    usable = [name for name in BACKENDS if name not in rejected]
    return usable, rejected


def modules_of(backend: str, *, triton: bool) -> list[str]:
    """What a shard imports in order to use a back end."""
    entry = BACKENDS[backend]
    names = [entry.implementation]
    if triton and entry.is_paged:
        names += [FUSED_OPS, "shard_kernels.triton.backend", "shard_kernels.triton.preload"]
    return names


def supported_instruction_sets(machine: str, cpu_flags: Collection[str]) -> list[str]:
    """Fastest first; always ends with the baseline."""
    return [each.name for each in for_machine(machine) if not each.missing_flags(cpu_flags)]
