"""The kernel, parity and recovery checks of the CPU suite, on a GPU."""

import signal

import pytest
import torch

from shard_kernels import self_test
from shard_kernels.interface import BackendSettings
from shard_kernels.selection import BACKENDS
from tests.support import kernels, oracle
from tests.support.streams import GATE, held_stream, release

ON_GPU = {"shards.device": "cuda", "shards.replicas": 1, "shards.gpu_memory_fraction": 0.5}
# 16-bit arithmetic cannot meet the fp32 tolerance: (log-probability, near-tie).
TOLERANCES = {"float32": (0.02, 0.002), "float16": (0.1, 0.1), "bfloat16": (0.6, 0.6)}
CASES = [
    ("sdpa", "float32"),
    ("sdpa", "float16"),
    ("flash", "float16"),
    ("flash", "bfloat16"),
    ("triton", "float16"),
    ("triton", "bfloat16"),
]


def skip_unless_it_fits(name):
    if name != "sdpa" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs compute capability 8.0")
    if name == "flash" and torch.__version__ < "2.13":
        pytest.skip("needs torch 2.13")


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_kernels(name, dtype):
    skip_unless_it_fits(name)
    dtype = getattr(torch, dtype)
    settings = BackendSettings(torch.device("cuda"), dtype, dtype, BACKENDS[name].page_size, triton=True)
    backend = self_test.create_backend(name, settings)
    kernels.check_norm(backend)
    kernels.check_linear(backend, dtype)
    kernels.check_stale_nan(backend)
    for case in kernels.ATTENTION_CASES:
        if name != "flash" or "softcap" not in case:
            kernels.check_attention(backend, case)


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_parity(launch, smol, name, dtype):
    skip_unless_it_fits(name)
    server = launch({**ON_GPU, "shards.backend": name, "model.dtype": dtype}, model=smol)
    prompts = oracle.text_prompts(smol, [1000, *range(9, 24)])
    oracle.assert_served(server, smol, prompts, 16, *TOLERANCES[dtype])
    assert server.events("GPU cache sized")[0]["cuda_graphs"] == (name != "sdpa")


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_recovery_and_tensor_parallelism(launch, tiny, gpu_count, ranks):
    if ranks > gpu_count:
        pytest.skip(f"needs {ranks} GPUs")
    settings = {**ON_GPU, "model.dtype": "float16", "shards.tensor_parallel": ranks, "supervisor.stall_timeout": 10}
    server = launch(settings, fault=GATE)
    for count, number in enumerate((signal.SIGKILL, signal.SIGSEGV, signal.SIGSTOP), 1):
        stream = held_stream(server, "a")
        server.kill_shard(number, rank=ranks - 1)
        server.wait_restarts(count)
        release(server)
        assert stream.result().usage == (1, 60)
        assert [each["rank"] for each in server.status()["incidents"]] == [ranks - 1] * count
    oracle.assert_served(server, tiny, oracle.random_prompts([300, 1]), 20, *TOLERANCES["float16"])
