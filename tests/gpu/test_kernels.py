"""Every kernel against its reference. The default back end comes first."""

import pytest
import torch

from shard_kernels import self_test
from shard_kernels.interface import Attention, BackendSettings, Norm
from shard_kernels.selection import BACKENDS
from tests.support import kernels

CASES = [
    ("triton", "bfloat16"),
    ("sdpa", "float16"),
    ("flash", "bfloat16"),
    ("sdpa", "float32"),
    ("triton", "float16"),
]


@pytest.fixture(params=CASES, ids="-".join)
def case(request, backends, device):
    name, dtype = request.param
    if name not in backends:
        pytest.skip(f"this GPU, or this torch, cannot run {name}")
    dtype = getattr(torch, dtype)
    return name, BackendSettings(device, dtype, dtype, BACKENDS[name].page_size, triton="triton" in backends)


def test_self_test(case):
    norm = Norm(torch.empty(0), None, 1e-6, False)
    like_qwen3 = Attention(8, 2, 128, 128**-0.5, rotary=torch.zeros(1, 128), query_norm=norm, key_norm=norm)
    self_test.self_test(*case, self_test.KernelsUsed([like_qwen3], ["silu"], "int8"))


def test_sampling(case):
    kernels.check_sampling(self_test.create_backend(*case), rows=45, vocab_sizes=(1031, 128_256))


def test_products_and_norms(case):
    backend = self_test.create_backend(*case)
    kernels.check_norm(backend)
    kernels.check_linear(backend, backend.settings.dtype, shapes=((1, 576, 64), (131, 72, 70)))


def test_the_products_of_a_card_with_slow_16_bit_arithmetic(device):
    settings = BackendSettings(device, torch.float32, torch.float16, 16, narrow_products=True)
    self_test.self_test("sdpa", settings, self_test.KernelsUsed([], ["silu"], "int8"))


def test_attention(case):
    backend = self_test.create_backend(*case)
    kernels.check_stale_nan(backend)
    for name in kernels.ATTENTION_CASES:
        if case[0] != "flash" or "softcap" not in name:
            kernels.check_attention(backend, name)
