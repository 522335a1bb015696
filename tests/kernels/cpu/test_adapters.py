"""Layers whose rows have different adapters."""

import numpy
import pytest
import torch

from shard_kernels.interface import ADAPTER_SLOTS, NO_ADAPTER, Linear, LowRank
from shard_kernels.low_rank import trial
from shard_kernels.weights import FloatWeight

INPUTS = 83


@pytest.mark.parametrize("rounds", [False, True])
def test_the_self_test_passes(create_backend, rounds):
    trial.self_test(create_backend(rounds=rounds))


@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize(
    ("outputs", "activation", "gated"), [((70, 1, 129), None, False), ((75, 75), "silu", True), ((9,), "gelu", False)]
)
def test_a_row_has_the_same_bits_in_any_batch(create_backend, rounds, outputs, activation, gated):
    weights = [FloatWeight(torch.randn(count, INPUTS).bfloat16()) for count in outputs]
    spec = Linear(weights, [torch.randn(count) for count in outputs], activation, gated)
    alone = create_backend(rounds=rounds)
    together = create_backend(rounds=rounds, threads=3)
    layers = [backend.adaptable_linear(spec) for backend in (alone, together)]
    dtype = alone.settings.adapter_dtype
    for slot, rank in ((1, 5), (2, 1), (ADAPTER_SLOTS, 16)):
        terms = [LowRank(torch.randn(rank, INPUTS).to(dtype), torch.randn(each, rank).to(dtype)) for each in outputs]
        for layer in layers:
            layer.attach(slot, terms)
    layers[0].detach(2)
    layers[1].detach(2)

    x = torch.randn(300, INPUTS)
    slots = numpy.random.default_rng(0).choice([NO_ADAPTER, 1, 2, ADAPTER_SLOTS], len(x))
    batch = layers[1](x, together.begin_adapted(slots))
    assert torch.equal(batch[:4], layers[0](x[:4], alone.begin_adapted(slots[:4])))
    for row, slot in enumerate(slots):
        own = x[row : row + 1]
        assert torch.equal(batch[row], layers[0](own, alone.begin_adapted(slots[row : row + 1]))[0])
        assert torch.equal(batch[row], layers[0].plain(own)[0]) == (slot in (NO_ADAPTER, 2))
