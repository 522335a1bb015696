"""Binds operations to the C++ kernels. A token's result is bit-identical in any batch and with any thread count."""

from array import array
from collections.abc import Sequence
from ctypes import addressof, c_uint64
from typing import Any

import torch
from torch import Tensor

from shard_kernels.cpu import native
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
)

_WEIGHT_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int8)


class _Output:
    """A result buffer that all layers share, since allocating one costs as much as a small kernel."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.resize(0)

    def resize(self, rows: int) -> None:
        self.rows = rows
        self.tensor = torch.empty(rows, self.width, dtype=torch.float32)
        self.address = self.tensor.data_ptr()


class CpuBackend(Backend):
    def __init__(self, settings: BackendSettings) -> None:
        super().__init__(settings)
        self.library = native.load(settings.cpu_isa)
        self._unwatched = c_uint64()
        self._team = native.Team(torch.get_num_threads(), settings.progress_address or addressof(self._unwatched))
        self.team = addressof(self._team)
        self._outputs: dict[tuple[str, int], _Output] = {}
        # Everything that native code has a pointer to. Each operation refers to the back end, which keeps it alive.
        self._held: list[object] = []

    def output(self, kind: str, width: int) -> _Output:
        return self._outputs.setdefault((kind, width), _Output(width))

    def hold(self, value: Any) -> int | None:
        """The address of a structure or of an fp32 copy of a small tensor, valid while the back end lives."""
        if value is None:
            return None
        if isinstance(value, Tensor):
            value = value.float().contiguous()
        self._held.append(value)
        return value.data_ptr() if isinstance(value, Tensor) else addressof(value)

    def hold_norm(self, spec: Norm | None) -> int | None:
        if spec is None:
            return None
        weight, bias = self.hold(spec.weight), self.hold(spec.bias)
        return self.hold(native.Norm(self.team, weight, bias, len(spec.weight), spec.centered, spec.eps))

    def place(self, weight: Tensor) -> Tensor:
        weight = weight if weight.dtype in _WEIGHT_TYPES else weight.float()
        return weight if weight.stride(1) == 1 else weight.contiguous()

    def norm(self, spec: Norm) -> NormOp:
        op, out = self.hold_norm(spec), self.output("norm", len(spec.weight))

        def run(x: Tensor, delta: Tensor | None) -> Tensor:
            if out.rows != (rows := x.shape[0]):
                out.resize(rows)
            self.library.sk_norm(op, x.data_ptr(), None if delta is None else delta.data_ptr(), out.address, rows)
            return out.tensor

        return run

    def linear(self, spec: Linear) -> LinearOp:
        weights = [self.place(weight) for weight in spec.weights]
        self._held.append(weights)
        described = native.Linear(
            team=self.team,
            part_count=len(weights),
            inputs=weights[0].shape[1],
            outputs=len(weights[0]) if spec.gated else sum(map(len, weights)),
            activation=native.ACTIVATIONS.index(spec.activation),
            gated=spec.gated,
        )
        for index, weight in enumerate(weights):
            bias = self.hold(spec.biases[index]) if spec.biases else None
            scales = self.hold(spec.scales[index]) if spec.scales else None
            kind = _WEIGHT_TYPES.index(weight.dtype)
            described.parts[index] = native.Matrix(weight.data_ptr(), bias, scales, kind, len(weight), weight.stride(0))
        op = self.hold(described)
        out = self.output(spec.activation or "linear", described.outputs)

        def run(x: Tensor) -> Tensor:
            if out.rows != (rows := x.shape[0]):
                out.resize(rows)
            self.library.sk_linear(op, x.data_ptr(), out.address, rows)
            return out.tensor

        return run

    def attention(self, spec: Attention) -> AttentionOp:
        return _CpuAttention(self, spec)

    def begin(self, spans: Sequence[Span], max_keys: int = 0) -> "_Step":
        return _Step(spans)


class _Step:
    def __init__(self, spans: Sequence[Span]) -> None:
        self._spans, self._pages = array("i"), array("i")
        self.rows = 0
        for span in spans:
            self._spans.extend((self.rows, span.length, span.start, len(self._pages)))
            self._pages.extend(span.pages)
            self.rows += span.length
        self._step = native.Step(self._spans.buffer_info()[0], self._pages.buffer_info()[0], len(spans))
        self.address = addressof(self._step)


class _CpuAttention(AttentionOp):
    def __init__(self, backend: CpuBackend, spec: Attention) -> None:
        self._spec, self._backend = spec, backend
        self._out = backend.output("attention", spec.heads * spec.head_dim)
        self._op = native.Attention(
            team=backend.team,
            query_norm=backend.hold_norm(spec.query_norm),
            key_norm=backend.hold_norm(spec.key_norm),
            rotary=backend.hold(spec.rotary),
            rotary_dim=0 if spec.rotary is None else spec.rotary.shape[1],
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_dim=spec.head_dim,
            window=spec.window,
            scale=spec.scale,
            softcap=spec.softcap,
        )
        self._address = addressof(self._op)

    def allocate(self, pages: int) -> None:
        dim = self._spec.head_dim
        shape = (pages, self._spec.kv_heads, native.PAGE, 2 * dim + -dim % native.PAGE)
        self._cache = lazy_zeros(shape, torch.float32, torch.device("cpu"))
        self._op.cache = self._cache.data_ptr()

    def __call__(self, qkv: Tensor, step: _Step) -> Tensor:
        out = self._out
        if out.rows != step.rows:
            out.resize(step.rows)
        self._backend.library.sk_attention(self._address, step.address, qkv.data_ptr(), out.address)
        return out.tensor
