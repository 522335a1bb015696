"""Everything but the attention product in plain PyTorch, for the back ends that run on any device."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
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
    Linear,
    LinearOp,
    Norm,
    NormOp,
    Settings,
    Span,
    lazy_zeros,
    upload,
)

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "relu": functional.relu,
}


class EagerStep:
    """A step's positions and cache slots, on the device."""

    def __init__(self, spans: Sequence[Span], settings: Settings) -> None:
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
    age = queries - keys
    return (age >= 0) & (age < window) if window else age >= 0


class EagerBackend(Backend):
    def place(self, weight: Tensor) -> Tensor:
        return weight.to(self.settings.device, self.settings.weight_dtype)

    def norm(self, spec: Norm) -> NormOp:
        weight = spec.weight.to(self.settings.device, torch.float32)
        bias = None if spec.bias is None else spec.bias.to(weight)
        eps, centered = spec.eps, spec.centered

        def run(x: Tensor, delta: Tensor | None) -> Tensor:
            if delta is not None:
                x += delta
            if centered:
                return functional.layer_norm(x.float(), weight.shape, weight, bias, eps).to(x.dtype)
            return functional.rms_norm(x.float(), weight.shape, weight, eps).to(x.dtype)

        return run

    def linear(self, spec: Linear) -> LinearOp:
        parts = [self.place(weight) for weight in spec.weights]
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        bias = torch.cat(list(spec.biases)).to(weight.device, self.settings.dtype) if spec.biases else None
        activation, gated = ACTIVATIONS[spec.activation], spec.gated

        def run(x: Tensor) -> Tensor:
            out = functional.linear(x, weight.to(x.dtype), bias)
            if not gated:
                return activation(out)
            gate, up = out.chunk(2, dim=-1)
            return activation(gate) * up

        return run

    def begin(self, spans: Sequence[Span]) -> EagerStep:
        return EagerStep(spans, self.settings)


class EagerAttention(AttentionOp):
    """Keeps keys and values as [slot, kv_head, head_dim]; a subclass supplies the product."""

    def __init__(self, backend: EagerBackend, spec: Attention) -> None:
        self.spec, self.settings = spec, backend.settings
        self._query_norm = spec.query_norm and backend.norm(spec.query_norm)
        self._key_norm = spec.key_norm and backend.norm(spec.key_norm)

    def allocate(self, pages: int) -> None:
        shape = (2, pages * self.settings.page_size, self.spec.kv_heads, self.spec.head_dim)
        self.keys, self.values = lazy_zeros(shape, self.settings.dtype, self.settings.device)

    def __call__(self, qkv: Tensor, step: EagerStep) -> Tensor:
        spec = self.spec
        heads = qkv.view(len(qkv), -1, spec.head_dim)
        queries, keys, values = heads.split_with_sizes([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
        if self._query_norm and self._key_norm:
            queries, keys = self._query_norm(queries, None), self._key_norm(keys, None)
        if spec.rotary is not None:
            angles = spec.rotary[step.positions, None]
            queries, keys = _rotate(queries, angles), _rotate(keys, angles)
        self.keys.index_copy_(0, step.slots, keys)
        self.values.index_copy_(0, step.slots, values)
        return self.attend(queries, step).flatten(1)

    @abstractmethod
    def attend(self, queries: Tensor, step: Any) -> Tensor:
        """[tokens, heads, head_dim] to the same, over the cache."""


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.chunk(2, dim=-1)
    width = angles.shape[-1]
    first, second = heads[..., :width].float().chunk(2, dim=-1)
    turned = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
    return torch.cat([turned.to(heads.dtype), heads[..., width:]], dim=-1)
