"""The instruction sets that the C++ kernels are built for.

setup.py runs this file before anything is installed, so it may import only the standard library.

A new instruction set also needs vector operations in src/simd.h and src/dot.h, a choice of `shards.cpu_isa` in
launcher/config/schema.py, and a case in tests/kernels/test_emulated.py. If torch should be held to it too, enter it
in `_TORCH_ISA_VARIABLES` in launcher/supervisor/recovery/remedies.py.
"""

import hashlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

_HERE = Path(__file__).parent
SOURCES = (
    "activation.h",
    "attention.h",
    "cache_forms.h",
    "delta_net.h",
    "dot.h",
    "experts.h",
    "grouped_linear.h",
    "kv_cache.h",
    "library.cpp",
    "linear.h",
    "norm.h",
    "products/amx.h",
    "products/floats.h",
    "products/floats_transposed.h",
    "products/low_rank.h",
    "products/matrix.h",
    "products/packed_bytes.h",
    "products/packed_codes.h",
    "products/packed_floats.h",
    "router.h",
    "sampling.h",
    "scratch.h",
    "simd.h",
    "thread_pool.h",
)


class InstructionSet(NamedTuple):
    name: str
    machine: str | None  # as platform.machine() gives it, or None for any machine
    cpu_flags: tuple[str, ...]  # what the processor must have, as /proc/cpuinfo spells it
    compiler_flags: tuple[str, ...]

    @property
    def library(self) -> Path:
        return _HERE / f"_{self.name}.abi3.so"

    def missing_flags(self, cpu_flags: Collection[str]) -> list[str]:
        return [flag for flag in self.cpu_flags if flag not in cpu_flags]


def _x86(name: str, cpu_flags: tuple[str, ...]) -> InstructionSet:
    """On x86, the compiler's option for a feature is the processor's flag with -m before it, but for underscores."""
    compiler_flags = tuple("-m" + flag.replace("amx_", "amx-").replace("_", "") for flag in cpu_flags)
    return InstructionSet(name, "x86_64", cpu_flags, compiler_flags)


_AVX2_FLAGS = ("avx2", "fma", "f16c")
_AVX512_FLAGS = (*_AVX2_FLAGS, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_AVX512_VNNI_FLAGS = (*_AVX512_FLAGS, "avx512_vnni")
_AVX512_BF16_FLAGS = (*_AVX512_VNNI_FLAGS, "avx512_bf16")

_FASTEST_FIRST = (
    _x86("amx", (*_AVX512_BF16_FLAGS, "amx_tile", "amx_bf16")),
    _x86("avx512_bf16", _AVX512_BF16_FLAGS),
    _x86("avx512_vnni", _AVX512_VNNI_FLAGS),
    _x86("avx512", _AVX512_FLAGS),
    _x86("avx_vnni", (*_AVX2_FLAGS, "avx_vnni")),
    _x86("avx2", _AVX2_FLAGS),
    InstructionSet("neon_dot", machine="aarch64", cpu_flags=("asimddp",), compiler_flags=("-march=armv8.2-a+dotprod",)),
    InstructionSet("neon", machine="aarch64", cpu_flags=("asimd",), compiler_flags=()),
    InstructionSet("baseline", machine=None, cpu_flags=(), compiler_flags=("-DPORTABLE",)),
)
INSTRUCTION_SETS = {each.name: each for each in _FASTEST_FIRST}


def for_machine(machine: str) -> list[InstructionSet]:
    """The instruction sets that are built on this kind of machine, fastest first."""
    return [each for each in INSTRUCTION_SETS.values() if each.machine in (machine, None)]


def read_installed(path: Path) -> bytes:
    """A file beside this one. It comes from where this module came from, which an upgrade on the disk may not reach."""
    loader: Any = __spec__.loader if __spec__ else None  # setup.py runs this file without importing it
    return bytes(loader.get_data(str(path))) if loader else path.read_bytes()


def source_hash() -> str:
    """Identifies the C++ source. Each library embeds it, because a failed build leaves the old library in place."""
    digest = hashlib.sha256()
    for name in SOURCES:
        digest.update(read_installed(_HERE / "src" / name))
    return digest.hexdigest()


def current_builds() -> list[str]:
    """The instruction sets whose library is present and built from this source.

    It searches each file for the hash, because loading a library may run instructions that this processor lacks.
    """
    current_hash = source_hash().encode()
    builds = []
    for each in INSTRUCTION_SETS.values():
        with suppress(FileNotFoundError):
            if current_hash in read_installed(each.library):
                builds.append(each.name)
    return builds
