"""Everything but the attention product in plain PyTorch, for the back ends that run on any device."""

import pkgutil
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shard_kernels.interface import (
    Attention,
    AttentionOp,
    Backend,
    BackendSettings,
    Linear,
    LinearOp,
    Norm,
    NormOp,
    Span,
    lazy_zeros,
    upload,
)

_SLAB = 1 << 24
ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "relu": functional.relu,
}


class EagerStep:
    """A step's positions and cache slots, on the device."""

    def __init__(self, spans: Sequence[Span], settings: BackendSettings) -> None:
        self.spans, self.page_size = spans, settings.page_size
        self.first_rows = [0, *accumulate(span.length for span in spans)]
        size, widest = settings.page_size, max(len(span.pages) for span in spans)
        places = [(span, at) for span in spans for at in range(span.start, span.start + span.length)]
        self.integers = partial(upload, dtype=torch.int64, device=settings.device)
        self.positions = self.integers([at for _, at in places])
        self.slots = self.integers([span.pages[at // size] * size + at % size for span, at in places])
        self.page_table = self.integers([[*span.pages, *[0] * (widest - len(span.pages))] for span in spans])

    def slots_of(self, sequences: Tensor | int, positions: Tensor) -> Tensor:
        pages = self.page_table[sequences, positions // self.page_size]
        return pages * self.page_size + positions % self.page_size


def visible(queries: Tensor, keys: Tensor, window: int) -> Tensor:
    """Which key positions each query position may attend to."""
    return (keys <= queries) & (keys > queries - window) if window else keys <= queries


class SmallSteps:
    """The steps of which Triton has fused versions."""

    def normalize(self, norm: Norm, x: Tensor, delta: Tensor | None) -> Tensor:
        if delta is not None:
            x += delta
        if norm.centered:
            return functional.layer_norm(x.float(), norm.weight.shape, norm.weight, norm.bias, norm.eps).to(x.dtype)
        return functional.rms_norm(x.float(), norm.weight.shape, norm.weight, norm.eps).to(x.dtype)

    def gate(self, activation: str | None, x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return ACTIVATIONS[activation](first) * second

    def widening_product(self, x: Tensor, weight: Tensor, scales: Tensor | None) -> Tensor:
        """For weights kept in a narrower type than the arithmetic: only a slab of them is wide at any time."""
        rows, results = max(1, _SLAB // weight.shape[1]), []
        for start in range(0, len(weight), rows):
            slab = weight[start : start + rows]
            results.append(
                functional.linear(
                    x, (slab if scales is None else slab * scales[start : start + rows, None]).to(x.dtype)
                )
            )
        return torch.cat(results, dim=1)

    def admit(self, op: "EagerAttention", qkv: Tensor, step: Any) -> Tensor:
        """Normalises and rotates the heads, caches keys and values, and returns the queries."""
        spec = op.spec
        heads = qkv.view(len(qkv), -1, spec.head_dim)
        queries, keys, values = heads.split_with_sizes([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
        if spec.query_norm and spec.key_norm:
            queries, keys = self.normalize(spec.query_norm, queries, None), self.normalize(spec.key_norm, keys, None)
        if spec.rotary is not None:
            angles = spec.rotary.index_select(0, step.positions)[:, None]
            queries, keys = _rotate(queries, angles), _rotate(keys, angles)
        op.keys[step.slots], op.values[step.slots] = keys, values
        return queries


class EagerBackend(Backend):
    def __init__(self, settings: BackendSettings) -> None:
        super().__init__(settings)
        fused = settings.triton and self.replayable
        self.steps: SmallSteps = (
            pkgutil.resolve_name("shard_kernels.triton.fused:FusedSteps")() if fused else SmallSteps()
        )

    def place(self, weight: Tensor) -> Tensor:
        return weight.to(self.settings.device, self.settings.weight_dtype if weight.is_floating_point() else None)

    def place_norm(self, spec: Norm) -> Norm:
        weight = spec.weight.to(self.settings.device, torch.float32)
        return replace(spec, weight=weight, bias=None if spec.bias is None else spec.bias.to(weight))

    def norm(self, spec: Norm) -> NormOp:
        return partial(self.steps.normalize, self.place_norm(spec))

    def linear(self, spec: Linear) -> LinearOp:
        parts = [self.place(weight) for weight in spec.weights]
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        bias = torch.cat(list(spec.biases)).to(weight.device, self.settings.dtype) if spec.biases else None
        finish = partial(self.steps.gate, spec.activation) if spec.gated else ACTIVATIONS[spec.activation]
        if weight.dtype == self.settings.dtype:
            return lambda x: finish(functional.linear(x, weight, bias))
        product = partial(
            self.steps.widening_product,
            weight=weight,
            scales=torch.cat(list(spec.scales)).to(weight.device) if spec.scales else None,
        )
        return lambda x: finish(product(x) if bias is None else product(x) + bias)

    def begin(self, spans: Sequence[Span], max_keys: int = 0) -> Any:
        return EagerStep(spans, self.settings)


class EagerAttention(AttentionOp):
    """Keeps keys and values as [slot, kv_head, head_dim]; a subclass supplies the product."""

    def __init__(self, backend: EagerBackend, spec: Attention) -> None:
        if spec.query_norm and spec.key_norm:
            spec = replace(
                spec, query_norm=backend.place_norm(spec.query_norm), key_norm=backend.place_norm(spec.key_norm)
            )
        self.spec, self.settings, self._steps = spec, backend.settings, backend.steps

    def allocate(self, pages: int) -> None:
        shape = (2, pages * self.settings.page_size, self.spec.kv_heads, self.spec.head_dim)
        self.keys, self.values = lazy_zeros(shape, self.settings.dtype, self.settings.device)

    def __call__(self, qkv: Tensor, step: Any) -> Tensor:
        return self.attend(self._steps.admit(self, qkv, step), step).flatten(1)

    @abstractmethod
    def attend(self, queries: Tensor, step: Any) -> Tensor:
        """[tokens, heads, head_dim] to the same, over the cache."""


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.chunk(2, dim=-1)
    width = angles.shape[-1]
    first, second = heads[..., :width].float().chunk(2, dim=-1)
    turned = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
    return torch.cat([turned.to(heads.dtype), heads[..., width:]], dim=-1)
