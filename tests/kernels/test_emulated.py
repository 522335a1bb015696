"""Instruction sets that an x86 test machine may lack, against the baseline build."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from shard_kernels.cpu import isa

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates from x86")

SAMPLE_PROGRAM = Path(__file__).with_name("sample_outputs.cpp")
KERNEL_SOURCES = Path(isa.__file__).with_name("src")
COMMON_FLAGS = ["-std=c++17", "-O1", "-pthread", "-ffp-contract=off", "-w", "-Wno-psabi", f"-I{KERNEL_SOURCES}"]
ARM_COMPILER = "aarch64-linux-gnu-g++"
ARM_EMULATOR = "qemu-aarch64"

# This stands in for <immintrin.h>. SIMDe implements the intrinsics in plain C, except for the few that are spelt out.
SIMDE_HEADER = """
#pragma once
#undef __AVX512F__
#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
template <class To, class From> To lanes(const void* from, int skip = 0) {
  To to;
  for (size_t i = 0; i < sizeof to / 4; i++) {
    From each;
    memcpy(&each, (From*)from + skip + i, sizeof each);
    to[i] = each;
  }
  return to;
}
typedef int Ints __attribute__((vector_size(64)));
#define _mm512_cvtepu16_epi32(v) [](__m256i x) { return lanes<Ints, uint16_t>(&x); }(v)
#define _mm512_cvtepi8_epi32(v) [](__m128i x) { return lanes<Ints, int8_t>(&x); }(v)
#define _mm512_cvtepi32_ps(v) __builtin_convertvector(v, __m512)
#define _mm512_cvtph_ps(v) [](__m256i x) { return lanes<__m512, _Float16>(&x); }(v)
#define _mm512_extractf32x8_ps(v, half) lanes<__m256, float>(&v, 8 * half)
#define asm(...)
"""


def sample_outputs(folder, compiler, flags, emulator=()):
    """Builds and runs the sample program, and returns the numbers that it prints."""
    program = folder / "program"
    subprocess.run([compiler, *COMMON_FLAGS, *flags, SAMPLE_PROGRAM, "-o", program], check=True)
    printed = subprocess.check_output([*emulator, program])
    return torch.tensor([float(number) for number in printed.split()])


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return sample_outputs(tmp_path_factory.mktemp("baseline"), "g++", ["-DPORTABLE"])


@pytest.mark.skipif(
    not (shutil.which(ARM_COMPILER) and shutil.which(ARM_EMULATOR)), reason="needs qemu-user and g++ for aarch64"
)
def test_neon_under_qemu(tmp_path, baseline):
    found = sample_outputs(tmp_path, ARM_COMPILER, ["-static"], [ARM_EMULATOR])
    torch.testing.assert_close(found, baseline, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(not Path("/usr/include/simde").exists(), reason="needs SIMDe (libsimde-dev)")
def test_avx512_through_simde(tmp_path, baseline):
    """qemu has no AVX-512, so the intrinsics are replaced when the program is compiled."""
    (tmp_path / "immintrin.h").write_text(SIMDE_HEADER)
    found = sample_outputs(tmp_path, "g++", ["-D__AVX512F__", f"-I{tmp_path}"])
    torch.testing.assert_close(found, baseline, rtol=1e-4, atol=1e-4)
