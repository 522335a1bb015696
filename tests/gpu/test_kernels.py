"""Every kernel against its reference. The default back end comes first."""

import pytest
import torch

from shard_kernels import self_test
from shard_kernels.interface import Attention, BackendSettings, Norm
from shard_kernels.selection import BACKENDS
from tests.support import kernels
from tests.support.formats.schemes import SCHEMES
from tests.support.gpu import packed_products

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
    self_test.self_test(*case, self_test.KernelsUsed([like_qwen3], ["silu"], [SCHEMES["int4"]]))


def test_sampling(case):
    kernels.check_sampling(self_test.create_backend(*case), rows=45, vocab_sizes=(1031, 128_256))


def test_products_and_norms(case):
    backend = self_test.create_backend(*case)
    kernels.check_norm(backend)
    kernels.check_linear(backend, backend.settings.dtype, shapes=((1, 576, 64), (131, 72, 70)))


def test_the_products_of_a_card_with_slow_16_bit_arithmetic(device):
    settings = BackendSettings(device, torch.float32, torch.float16, 16, narrow_products=True)
    self_test.self_test("sdpa", settings, self_test.KernelsUsed([], ["silu"], [SCHEMES["int8"], SCHEMES["int4"]]))


def test_attention(case):
    backend = self_test.create_backend(*case)
    kernels.check_stale_nan(backend)
    for name in kernels.ATTENTION_CASES:
        if case[0] != "flash" or "softcap" not in name:
            kernels.check_attention(backend, name)


@pytest.fixture
def default_backend(backends, device):
    """Triton's products if the card has them, and otherwise torch's."""
    name = backends[0]
    settings = BackendSettings(device, torch.float16, torch.float16, BACKENDS[name].page_size, triton=name == "triton")
    return self_test.create_backend(name, settings)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_packed_products(default_backend, scheme):
    packed_products.check_scheme(default_backend, SCHEMES[scheme])


def test_packed_products_with_orders_and_extreme_factors(default_backend):
    packed_products.check_cuts_and_orders(default_backend)
    packed_products.check_extreme_factors(default_backend)
    packed_products.check_every_fp8_code(default_backend)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_packed_products_without_triton(device, scheme):
    backend = self_test.create_backend("sdpa", BackendSettings(device, torch.float16, torch.float16, 16))
    packed_products.check_scheme(backend, SCHEMES[scheme], all_rows=[3])
