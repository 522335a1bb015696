"""The self-test of layers with adapters. It runs before the first adapter loads, so other servers never pay for it."""

import numpy
import torch
from torch import Tensor
from torch.nn import functional

from shard_kernels.interface import NO_ADAPTER, Backend, Linear, LowRank
from shard_kernels.weights import FloatWeight

# The largest errors allowed, as fractions of the largest value.
_TOLERANCE = 1e-3
_TOLERANCE_IN_16_BITS = 6e-2
# Sizes that leave a remainder in every kernel's tiles.
_INPUTS = 72
_OUTPUTS = 104
_RANKS = {1: (6, 6), 2: (None, 17)}  # by slot, for each of two matrices
_SLOTS_OF_ROWS = [2, NO_ADAPTER, 1, *[2] * 26, NO_ADAPTER, 1]


class WrongResultError(Exception):
    pass


def self_test(backend: Backend) -> None:
    """Compares a gated layer, whose rows have two adapters or none, with the merged weights. Raises if it is wrong."""
    settings = backend.settings
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        """Values that are exact in every type."""
        return torch.randint(-64, 64, shape, generator=generator) / 256

    weights = [random(_OUTPUTS, _INPUTS) for _ in range(2)]
    layer = backend.adaptable_linear(Linear([FloatWeight(each) for each in weights], activation="silu", gated=True))
    merged = {slot: list(weights) for slot in (NO_ADAPTER, *_RANKS)}
    for slot, ranks in _RANKS.items():
        terms: list[LowRank | None] = [None, None]
        for part, rank in enumerate(ranks):
            if rank:
                a = random(rank, _INPUTS)
                b = 4 * random(_OUTPUTS, rank)
                merged[slot][part] = weights[part] + b @ a
                terms[part] = LowRank(a.to(settings.adapter_dtype), b.to(settings.adapter_dtype))
        layer.attach(slot, terms)

    x = 4 * random(len(_SLOTS_OF_ROWS), _INPUTS)
    gates, ups = (
        torch.stack([merged[slot][part] @ row for slot, row in zip(_SLOTS_OF_ROWS, x, strict=True)]) for part in (0, 1)
    )
    expected = functional.silu(gates) * ups
    adapted = backend.begin_adapted(numpy.array(_SLOTS_OF_ROWS))
    result = layer(x.to(settings.device, settings.dtype), adapted).to("cpu", torch.float32)
    error = float((result - expected).abs().max() / expected.abs().max())
    tolerance = _TOLERANCE if settings.coarsest_dtype == torch.float32 else _TOLERANCE_IN_16_BITS
    if not error <= tolerance:  # written so that a NaN fails too
        raise WrongResultError(f"the back end computes adapters wrongly: it is off by {error:.2g} of the largest value")
