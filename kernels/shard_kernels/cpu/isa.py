"""The instruction sets that the C++ kernels are built for.

setup.py runs this file before anything is installed, so it may import only the standard library.

A new instruction set also needs vector operations in src/simd.h, a choice of `shards.cpu_isa` in
launcher/config/schema.py, and a case in tests/kernels/test_emulated.py. If torch should be held to it too, enter it
in `_TORCH_ISA_VARIABLES` in launcher/supervisor/recovery/remedies.py.
"""

import hashlib
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

_HERE = Path(__file__).parent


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
    """On x86, the compiler's option for a feature is the processor's flag with -m before it."""
    compiler_flags = tuple(f"-m{flag}" for flag in cpu_flags)
    return InstructionSet(name, "x86_64", cpu_flags, compiler_flags)


_AVX2_FLAGS = ("avx2", "fma", "f16c")
_AVX512_FLAGS = (*_AVX2_FLAGS, "avx512f", "avx512bw", "avx512dq", "avx512vl")

_FASTEST_FIRST = (
    _x86("avx512", _AVX512_FLAGS),
    _x86("avx2", _AVX2_FLAGS),
    InstructionSet("neon", machine="aarch64", cpu_flags=("asimd",), compiler_flags=()),
    InstructionSet("baseline", machine=None, cpu_flags=(), compiler_flags=("-DPORTABLE",)),
)
INSTRUCTION_SETS = {each.name: each for each in _FASTEST_FIRST}


def for_machine(machine: str) -> list[InstructionSet]:
    """The instruction sets that are built on this kind of machine, fastest first."""
    return [each for each in INSTRUCTION_SETS.values() if each.machine in (machine, None)]


def source_hash() -> str:
    """Identifies the C++ source. Each library embeds it, because a failed build leaves the old library in place."""
    sources = [*_HERE.glob("src/*.h"), *_HERE.glob("src/*.cpp")]
    digest = hashlib.sha256()
    for path in sorted(sources):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def current_builds() -> list[str]:
    """The instruction sets whose library is present and built from this source.

    It searches each file for the hash, because loading a library may run instructions that this processor lacks.
    """
    current_hash = source_hash().encode()
    present = [each for each in INSTRUCTION_SETS.values() if each.library.exists()]
    return [each.name for each in present if current_hash in each.library.read_bytes()]
