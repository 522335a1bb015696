"""The packed products of a card without Triton, run on the CPU."""

import pytest
import torch

from shard_kernels import self_test
from shard_kernels.interface import BackendSettings, Linear
from shard_kernels.packed.trial import pack_whole
from tests.support.formats.schemes import SCHEMES
from tests.support.gpu import packed_products

CPU = torch.device("cpu")
SETTINGS = {
    "float32": BackendSettings(CPU, torch.float32, torch.float32, 16),
    "float16": BackendSettings(CPU, torch.float16, torch.float16, 16),
    "like a P40": BackendSettings(CPU, torch.float32, torch.float16, 16, narrow_products=True),
}


@pytest.fixture(params=SETTINGS)
def backend(request, monkeypatch):
    monkeypatch.setattr("shard_kernels.torch_matrix._SLAB_ELEMENTS", 64 * 608)  # two panels, and then one
    return self_test.create_backend("sdpa", SETTINGS[request.param])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme(backend, scheme):
    packed_products.check_scheme(backend, SCHEMES[scheme], all_rows=(1, 5))


def test_cuts_orders_and_extreme_factors(backend):
    packed_products.check_cuts_and_orders(backend, all_rows=(5,))
    packed_products.check_extreme_factors(backend, all_rows=(5,))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_product_never_waits_for_the_device(scheme):
    """Meta tensors have no values for the host to read."""
    backend = self_test.create_backend("sdpa", BackendSettings(torch.device("meta"), torch.float16, torch.float16, 16))
    weight = pack_whole(packed_products.random_matrix(SCHEMES[scheme], 40, 300), range(3, 300))
    assert backend.linear(Linear([weight]))(torch.empty(2, 297, dtype=torch.float16, device="meta")).shape == (2, 40)
