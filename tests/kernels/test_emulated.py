"""Instruction sets that an x86 test machine may lack, against the baseline build."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from shard_kernels.cpu import isa

pytestmark = [pytest.mark.long, pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates from x86")]

SAMPLE_PROGRAM = Path(__file__).with_name("sample_outputs.cpp")
KERNEL_SOURCES = Path(isa.__file__).with_name("src")
COMMON_FLAGS = ["-std=c++17", "-O1", "-pthread", "-ffp-contract=off", "-w", "-Wno-psabi", f"-I{KERNEL_SOURCES}"]
ARM_COMPILER = "aarch64-linux-gnu-g++"
ARM_EMULATOR = "qemu-aarch64"
INTRINSICS = Path(__file__).with_name("emulated_intrinsics.h")
X86_MACROS = {
    "amx": ["__AVX512F__", "__AVX512VNNI__", "__AVX512BF16__", "__AMX_BF16__"],
    "avx512_bf16": ["__AVX512F__", "__AVX512VNNI__", "__AVX512BF16__"],
    "avx512": ["__AVX512F__"],
    "avx_vnni": ["__AVX2__", "__AVXVNNI__"],
}


def sample_outputs(folder, compiler, flags, emulator=()):
    """Builds and runs the sample program. Returns the numbers that are exact, and those from a rounded cache."""
    program = folder / "program"
    subprocess.run([compiler, *COMMON_FLAGS, *flags, SAMPLE_PROGRAM, "-o", program], check=True)
    printed = [subprocess.check_output([*emulator, program, *arguments]) for arguments in ([], ["rounded"])]
    return [torch.tensor([float(number) for number in each.split()]) for each in printed]


def assert_agree(found, baseline):
    torch.testing.assert_close(found[0], baseline[0], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(found[1], baseline[1], rtol=0, atol=1e-2)


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return sample_outputs(tmp_path_factory.mktemp("baseline"), "g++", ["-DPORTABLE"])


@pytest.mark.skipif(
    not (shutil.which(ARM_COMPILER) and shutil.which(ARM_EMULATOR)), reason="needs qemu-user and g++ for aarch64"
)
@pytest.mark.parametrize("name", ["neon", "neon_dot"])
def test_arm_under_qemu(tmp_path, baseline, name):
    flags = ["-static", *isa.INSTRUCTION_SETS[name].compiler_flags]
    assert_agree(sample_outputs(tmp_path, ARM_COMPILER, flags, [ARM_EMULATOR, "-cpu", "max"]), baseline)


@pytest.mark.skipif(not Path("/usr/include/simde").exists(), reason="needs SIMDe (libsimde-dev)")
@pytest.mark.parametrize("name", X86_MACROS)
def test_x86_through_simde(tmp_path, baseline, name):
    """qemu has none of these, so the intrinsics are replaced when the program is compiled."""
    shutil.copy(INTRINSICS, tmp_path / "immintrin.h")
    flags = [f"-I{tmp_path}", "-fno-strict-aliasing", *(f"-D{macro}" for macro in X86_MACROS[name])]
    assert_agree(sample_outputs(tmp_path, "g++", flags), baseline)
