"""Attention's rarer features, experts and recurrent layers where there is neither Triton nor C++."""

import weakref
from dataclasses import replace

import pytest
import torch

from shard_kernels import self_test
from shard_kernels.experts.definition import Experts
from shard_kernels.experts.trial import random_router
from shard_kernels.interface import BackendSettings
from shard_kernels.page_table import PageTable, Spans
from shard_kernels.recurrent.trial import random_delta_net
from shard_kernels.selection import Target, select
from tests.support.formats.schemes import SCHEMES
from tests.support.gpu import attention_features, mixtures, recurrence

EXACT = BackendSettings(torch.device("cpu"), torch.float32, torch.float32, 16)


@pytest.fixture
def backend():
    return self_test.create_backend("sdpa", EXACT)


@pytest.mark.parametrize("feature", attention_features.FEATURES)
def test_attention(backend, feature, monkeypatch):
    monkeypatch.setattr("shard_kernels.sdpa._CHUNK_KEYS", 128)
    attention_features.check(backend, feature, long=300)


@pytest.mark.parametrize(
    ("model", "usable", "reason"),
    [
        ({"sinks": True}, "triton", "sinks"),
        ({"sees_ahead": True}, "triton", "see each other"),
        ({"head_dim": 512}, "triton", "at most 256, found 512"),
        ({"head_dim": 576, "latent": True}, "triton", "latent attention"),
        ({"head_dim": 576}, "sdpa", "at most 256, found 576"),
    ],
)
def test_flash_is_refused_for_what_it_cannot_do(model, usable, reason):
    backends, rejected = select(Target("cuda", capability=(9, 0), dtype="bfloat16", torch_version=(2, 13), **model))
    assert backends[0] == usable
    assert reason in rejected["flash"]


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """On the CPU, sdpa takes a shorter way to the experts. This back end has no such way."""
    monkeypatch.setattr("shard_kernels.experts.with_torch._SLAB_ELEMENTS", 3 * 150 * 70)
    return self_test.create_backend("flash", EXACT)


def test_experts_on_the_cpu(backend):
    mixtures.check_floats(backend)
    mixtures.check_mixed_forms(backend)


def test_experts_on_a_gpu(as_on_a_gpu):
    mixtures.check_floats(as_on_a_gpu)
    mixtures.check_mixed_forms(as_on_a_gpu)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_packed_experts_on_a_gpu(as_on_a_gpu, scheme):
    mixtures.check_scheme(as_on_a_gpu, SCHEMES[scheme], all_rows=(1, 20))


def test_experts_on_a_card_with_slow_16_bit_arithmetic():
    like_a_p40 = replace(EXACT, weight_dtype=torch.float16, narrow_products=True)
    mixtures.check_mixed_forms(self_test.create_backend("flash", like_a_p40), all_rows=[7])


def test_stacked_experts_keep_no_second_copy(as_on_a_gpu):
    experts = mixtures.random_experts([None, SCHEMES["int4"]])
    originals = [weakref.ref(tensor) for tensor in (experts[0].gate.values, experts[1].down.codes)]
    bound = as_on_a_gpu.experts(Experts(experts, "silu", 1))
    del experts
    assert [each() for each in originals] == [None, None]
    del bound


@pytest.mark.parametrize("sizes", recurrence.SIZES)
def test_delta_net(backend, sizes, monkeypatch):
    monkeypatch.setattr("shard_kernels.recurrent.with_torch._BATCH_ELEMENTS", 10_000)
    recurrence.check(backend, sizes)


def test_delta_net_with_strong_decay(backend):
    recurrence.check(backend, "uneven", decay_factor=1e5)


@pytest.mark.parametrize("name", ["sdpa", "flash"])
@pytest.mark.parametrize("lengths", [[1], [1] * 9, [70, 1, 5]])
def test_no_step_waits_for_the_device(name, lengths):
    """Meta tensors have no values for the host to read."""
    meta = torch.device("meta")
    backend = self_test.create_backend(name, replace(EXACT, device=meta))
    generator = torch.Generator()
    x = torch.empty(sum(lengths), 150, device=meta)
    choices = backend.router(random_router(mixtures.ROUTERS["uneven groups"], 150, generator))(x)
    experts = mixtures.random_experts([None] * 14 + [SCHEMES["nvfp4"]], has_biases=True)
    assert backend.experts(Experts(experts, "silu", 6))(x, choices).shape == x.shape

    spec = random_delta_net(1, 2, 8, 8, 4, generator)
    op = backend.delta_net(spec)
    op.allocate(9)
    spans = Spans(PageTable(9, 8, 16, meta), range(len(lengths)), range(len(lengths)), lengths)
    assert op(x[:, : spec.channels], x[:, :20], backend.begin(spans)).shape == (len(x), 16)
