"""Creates a back end, and proves it against the reference before it is trusted with a request."""

import pkgutil
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from shard_kernels.interface import Attention, Backend, BackendSettings, Linear, Norm
from shard_kernels.quantize import quantize
from shard_kernels.reference import ReferenceBackend
from shard_kernels.selection import BACKENDS

_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 6e-2}
_WIDTH = 72


class SelfTestError(Exception):
    pass


class _Span(NamedTuple):
    start: int
    length: int
    pages: Sequence[int]


def create(name: str, settings: BackendSettings) -> Backend:
    backend: Backend = pkgutil.resolve_name(BACKENDS[name].implementation)(settings)
    return backend


def self_test(
    name: str, settings: BackendSettings, attention: Attention, activation: str, *, int8: bool = False
) -> None:
    """Runs each operation on random data, with the model's own head layout. Raises if a result is wrong."""
    exact = replace(settings, dtype=torch.float32, weight_dtype=torch.float32)
    expected = _exercise(ReferenceBackend(exact), attention, activation, int8)
    for operation, result in _exercise(create(name, settings), attention, activation, int8).items():
        error = float((result - expected[operation]).abs().max() / expected[operation].abs().max())
        if not error <= _TOLERANCE[settings.dtype]:
            raise SelfTestError(
                f"back end {name} computes {operation} wrongly: it is off by {error:.2g} of the largest value, "
                f"and {_TOLERANCE[settings.dtype]:g} is allowed"
            )


def _exercise(backend: Backend, attention: Attention, activation: str, int8: bool) -> dict[str, Tensor]:
    settings, generator, results = backend.settings, torch.Generator().manual_seed(0), {}

    def random(*shape: int) -> Tensor:  # exact in every type, so that both sides get the same numbers
        values = torch.randint(-64, 64, shape, generator=generator) / 32
        return values.to(settings.device, settings.dtype)

    def keep(operation: str, result: Tensor) -> None:
        results[operation] = result.to("cpu", torch.float32, copy=True)

    for centered in (False, True):
        norm = backend.norm(Norm(random(_WIDTH), random(_WIDTH) if centered else None, 1e-5, centered))
        keep("layer norm" if centered else "RMS norm", norm(random(9, _WIDTH), random(9, _WIDTH)))
    for stored, rows in ((torch.bfloat16, 1), (torch.bfloat16, 14), (torch.float16, 7), (torch.float32, 7)):
        weights = [(random(40, _WIDTH) / 8).to(stored) for _ in range(2)]
        linear = backend.linear(Linear(weights, [random(40), random(40)], activation, gated=True))
        keep(f"a product of {rows} rows with {stored}", linear(random(rows, _WIDTH)))
    for rows in (1, 20) if int8 else ():
        whole, scales = quantize(random(40, _WIDTH))
        keep(f"an int8 product of {rows} rows", backend.linear(Linear([whole], scales=[scales]))(random(rows, _WIDTH)))

    page = settings.page_size
    if attention.rotary is not None:
        attention = replace(attention, rotary=random(2 * page, attention.rotary.shape[1]).float() / 2)
    op = backend.attention(replace(attention, window=min(attention.window, page // 2)))
    op.allocate(4)
    width = (attention.heads + 2 * attention.kv_heads) * attention.head_dim
    for phase, spans in {
        "prefill": [_Span(0, page + 3, [3, 1]), _Span(0, 2, [2])],
        "mixed": [_Span(page + 3, 1, [3, 1]), _Span(2, 5, [2])],
        "decode": [_Span(page + 4, 1, [3, 1]), _Span(7, 1, [2])],
    }.items():
        keep(f"{phase} attention", op(random(sum(span.length for span in spans), width), backend.begin(spans)))
    return results
