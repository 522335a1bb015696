"""Every back end that runs here, against the reference, on shapes that leave a remainder everywhere."""

import platform
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from launcher.host import cpu
from shard_kernels import self_test
from shard_kernels.cpu import isa
from shard_kernels.cpu.backend import CpuBackend
from shard_kernels.interface import Attention, BackendSettings, Linear
from shard_kernels.packed.scheme import INT8
from shard_kernels.packed.weight import PackedWeight
from shard_kernels.selection import supported_instruction_sets
from shard_kernels.weights import FloatWeight
from tests.support import kernels
from tests.support.formats.schemes import SCHEMES

ISAS = supported_instruction_sets(platform.machine(), cpu.describe()[1])
EXACT = BackendSettings(torch.device("cpu"), torch.float32, torch.float32, 16)
CASES = {"sdpa": ("sdpa", EXACT), **{name: ("cpu", replace(EXACT, cpu_isa=name)) for name in ISAS}}


@pytest.fixture(params=CASES)
def backend(request):
    return self_test.create_backend(*CASES[request.param])


def test_every_instruction_set_is_built_from_this_source():
    """The extensions are optional, so a compile error would otherwise pass for a slow machine."""
    assert isa.current_builds() == [each.name for each in isa.for_machine(platform.machine())]
    sources = Path(isa.__file__).with_name("src")
    assert sorted(str(path.relative_to(sources)) for path in sources.rglob("*.*")) == list(isa.SOURCES)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
def test_linear(backend, stored):
    kernels.check_linear(backend, stored)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_packed(backend, scheme):
    kernels.check_packed(backend, scheme)


def test_norm(backend):
    kernels.check_norm(backend)


@pytest.mark.parametrize("case", kernels.ATTENTION_CASES)
def test_attention(backend, case):
    kernels.check_attention(backend, case)


def test_sampling(backend):
    kernels.check_sampling(backend)


def test_a_dead_requests_nan_does_not_reach_the_next_owner_of_its_page(backend):
    kernels.check_stale_nan(backend)


@pytest.mark.parametrize("name", ISAS)
def test_every_float16_weight_widens_exactly(name):
    values = torch.arange(-32768, 32768).to(torch.int16).view(torch.float16)
    result = self_test.create_backend(*CASES[name]).linear(Linear([FloatWeight(values[:, None])]))(torch.ones(1, 1))[0]
    torch.testing.assert_close(result, values.float(), rtol=0, atol=0, equal_nan=True)


def test_the_self_test_catches_a_wrong_kernel(monkeypatch):
    used = self_test.KernelsUsed([Attention(4, 2, 16, 0.25)], ["silu"])
    self_test.self_test("sdpa", EXACT, used)
    monkeypatch.setattr("shard_kernels.sdpa.visible", lambda queries, keys, *_: queries + 1 >= keys)
    with pytest.raises(self_test.SelfTestError, match="sdpa computes prefill attention wrongly"):
        self_test.self_test("sdpa", EXACT, used)


def test_the_self_test_covers_the_weight_form_that_a_model_uses(monkeypatch):
    describe = CpuBackend._matrix

    def with_doubled_scales(backend, weight, bias):
        if isinstance(weight, PackedWeight):
            weight = replace(weight, scales=2 * weight.scales)
        return describe(backend, weight, bias)

    monkeypatch.setattr(CpuBackend, "_matrix", with_doubled_scales)
    used = self_test.KernelsUsed([Attention(4, 2, 16, 0.25)], ["silu"])
    self_test.self_test("cpu", EXACT, used)
    with pytest.raises(self_test.SelfTestError, match="1 rows with 8-bit weights in groups of 64 wrongly"):
        self_test.self_test("cpu", EXACT, replace(used, schemes=[INT8]))


def test_a_kernel_does_not_wait_for_a_thread_that_has_no_core(tmp_path):
    """The other threads never get to run here, since each is stopped in a signal handler."""
    source = tmp_path / "stopped.cpp"
    source.write_text("""
    #include <csignal>
    #include <filesystem>
    #include "thread_pool.h"
    std::atomic<int> stopped{0};
    int main() {
      uint64_t progress = 0;
      const ThreadPool pool{4, &progress};
      std::atomic<int64_t> sum{0};
      for (int i = 0; i < 2000; i++) pool.parallel_for(10, Runs::kShrinking, [&](int64_t task) { sum += task; });
      signal(SIGUSR1, [](int) { stopped++; pause(); });
      for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
        const int id = std::stoi(task.path().filename());
        if (id != getpid()) syscall(SYS_tgkill, getpid(), id, SIGUSR1);
      }
      while (stopped < 3) std::this_thread::yield();
      pool.parallel_for(10, Runs::kSingle, [&](int64_t task) { sum += task; });
      return sum != 2001 * 45;
    }
    """)
    sources = Path(isa.__file__).with_name("src")
    subprocess.run(["g++", "-std=c++17", "-pthread", f"-I{sources}", source, "-o", tmp_path / "stopped"], check=True)
    subprocess.run([tmp_path / "stopped"], check=True, timeout=60)


@pytest.mark.skipif(not shutil.which("qemu-x86_64") or platform.machine() != "x86_64", reason="needs qemu-user on x86")
def test_the_baseline_build_runs_on_a_cpu_without_avx_and_the_avx2_build_does_not():
    script = """
import sys
from array import array
from ctypes import addressof, c_uint64
from shard_kernels.cpu import native
weights, x, out, work = array("H", [0x3F80] * 640), array("f", [0.5] * 320), array("f", [0] * 50), c_uint64()
thread_pool = native.ThreadPool(2, addressof(work))
op = native.Linear(thread_pool=addressof(thread_pool), part_count=1, inputs=64, outputs=10, activation=1)
op.parts[0] = native.Matrix(data=weights.buffer_info()[0], type=1, rows=10, stride=64)
native.load(sys.argv[1]).sk_linear(addressof(op), x.buffer_info()[0], out.buffer_info()[0], 5)
print(set(out))
"""
    baseline, avx2 = (
        subprocess.run(
            ["qemu-x86_64", "-cpu", "Nehalem", sys.executable, "-c", script, name],
            capture_output=True,
            text=True,
            check=False,
        )
        for name in ("baseline", "avx2")
    )
    assert (baseline.returncode, baseline.stdout) == (0, "{32.0}\n")
    assert avx2.returncode == -4


@pytest.mark.parametrize("name", ["triton", "flash"])
def test_what_a_spare_imports_is_all_that_its_back_end_needs_and_touches_no_gpu(name):
    pytest.importorskip("triton")
    script = f"""
import pkgutil, sys, torch, triton.runtime.cache
import shard.main
from shard_kernels import selection, self_test
from shard_kernels.interface import Attention, BackendSettings
for module in selection.modules_of("{name}", triton=True):
    pkgutil.resolve_name(module)
assert triton.runtime.cache.triton_key.cache_info().currsize and not torch.cuda.is_initialized()
before = set(sys.modules)
settings = BackendSettings(torch.device("cpu"), torch.float16, torch.float16, 16, triton=True)
self_test.create_backend("{name}", settings).attention(Attention(2, 1, 16, 1))
print(sorted(set(sys.modules) - before))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_the_self_test_catches_a_wrong_sampler(monkeypatch):
    monkeypatch.setattr("shard_kernels.sampling.with_torch._drop_the_rest", lambda *_: None)
    with pytest.raises(self_test.SelfTestError, match="sdpa samples wrongly with top-k"):
        self_test.self_test("sdpa", EXACT, self_test.KernelsUsed([], []))
