"""The instruction sets that the C++ kernels are built for. setup.py runs this file too: standard library only."""

import hashlib
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

_HERE = Path(__file__).parent


class InstructionSet(NamedTuple):
    name: str
    machine: str | None
    cpu_flags: tuple[str, ...]
    compiler_flags: tuple[str, ...]

    @property
    def library(self) -> Path:
        return _HERE / f"_{self.name}.abi3.so"

    def missing_flags(self, cpu_flags: Collection[str]) -> list[str]:
        return [flag for flag in self.cpu_flags if flag not in cpu_flags]


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

# Fastest first.
INSTRUCTION_SETS = {
    each.name: each
    for each in (
        InstructionSet("avx512", "x86_64", _AVX512, tuple(f"-m{flag}" for flag in _AVX512)),
        InstructionSet("avx2", "x86_64", _AVX2, tuple(f"-m{flag}" for flag in _AVX2)),
        InstructionSet("neon", "aarch64", ("asimd",), ()),
        InstructionSet("baseline", None, (), ("-DPORTABLE",)),
    )
}


def for_machine(machine: str) -> list[InstructionSet]:
    return [each for each in INSTRUCTION_SETS.values() if each.machine in (machine, None)]


def source_hash() -> str:
    """Identifies the C++ source. Each library embeds it, because a failed optional build keeps the old one."""
    digest = hashlib.sha256()
    for path in sorted([*_HERE.glob("src/*.h"), *_HERE.glob("src/*.cpp")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def current_builds() -> list[str]:
    """The instruction sets whose library is present and built from this source. Loads none of them."""
    wanted = source_hash().encode()
    return [
        name for name, each in INSTRUCTION_SETS.items() if each.library.exists() and wanted in each.library.read_bytes()
    ]
