"""Binds operations to the C++ kernels. A token's result is bit-identical in any batch and with any thread count."""

from ctypes import Structure, addressof, c_uint64

import numpy
import torch
from torch import Tensor

from shard_kernels.cpu import native
from shard_kernels.interface import (
    Attention,
    AttentionOp,
    Backend,
    BackendSettings,
    EmbeddingOp,
    Linear,
    LinearOp,
    Norm,
    NormOp,
    lazy_zeros,
)
from shard_kernels.packed.scheme import SCALE_SIZES
from shard_kernels.packed.weight import PackedWeight
from shard_kernels.page_table import Spans
from shard_kernels.sampling.request import SamplingRequest
from shard_kernels.weights import FloatWeight, Weight

_WEIGHT_TYPES = (torch.float32, torch.bfloat16, torch.float16)  # in the order of the C++ enum


class _OutputBuffer:
    """A result that all layers share, since allocating one costs as much as a small kernel."""

    def __init__(self, width: int) -> None:
        self._width = width
        self.resize(0)

    def resize(self, rows: int) -> None:
        self.rows = rows
        self.tensor = torch.empty(rows, self._width, dtype=torch.float32)
        self.address = self.tensor.data_ptr()


class CpuBackend(Backend):
    def __init__(self, settings: BackendSettings) -> None:
        super().__init__(settings)
        self.library = native.load(settings.cpu_isa)
        # Everything that native code has a pointer to. Each operation refers to the back end, which keeps it alive.
        self._kept_alive: list[object] = []
        self._buffers: dict[tuple[str, int], _OutputBuffer] = {}
        self._unwatched_progress = c_uint64()
        progress = settings.progress_address or addressof(self._unwatched_progress)
        self.thread_pool = self.keep_structure(native.ThreadPool(torch.get_num_threads(), progress))

    def buffer(self, kind: str, width: int) -> _OutputBuffer:
        """Operations of one kind share a buffer, so one's result must never be the input of another."""
        if (kind, width) not in self._buffers:
            self._buffers[kind, width] = _OutputBuffer(width)
        return self._buffers[kind, width]

    def keep_structure(self, structure: Structure) -> int:
        """Returns the address of the structure, which is valid while the back end lives."""
        self._kept_alive.append(structure)
        return addressof(structure)

    def keep_floats(self, tensor: Tensor | None) -> int | None:
        """The address of a small tensor as float32, which is valid while the back end lives."""
        if tensor is None:
            return None
        floats = tensor.float().contiguous()
        self._kept_alive.append(floats)
        return floats.data_ptr()

    def keep_norm(self, spec: Norm | None) -> int | None:
        if spec is None:
            return None
        norm = native.Norm(
            thread_pool=self.thread_pool,
            weight=self.keep_floats(spec.weight),
            bias=self.keep_floats(spec.bias),
            width=len(spec.weight),
            centered=spec.centered,
            eps=spec.eps,
        )
        return self.keep_structure(norm)

    def place(self, weight: Tensor) -> Tensor:
        """The kernels read a mapped file in place, if its type is theirs and each row is contiguous."""
        if weight.is_floating_point() and weight.dtype not in _WEIGHT_TYPES:
            weight = weight.float()
        return weight if weight.stride(1) == 1 else weight.contiguous()

    def norm(self, spec: Norm) -> NormOp:
        norm = self.keep_norm(spec)
        out = self.buffer("norm", len(spec.weight))

        def run(x: Tensor, delta: Tensor | None) -> Tensor:
            rows = x.shape[0]
            if out.rows != rows:
                out.resize(rows)
            self.library.sk_norm(norm, x.data_ptr(), None if delta is None else delta.data_ptr(), out.address, rows)
            return out.tensor

        return run

    def linear(self, spec: Linear) -> LinearOp:
        described = self._describe(spec)
        linear = self.keep_structure(described)
        out = self.buffer(spec.activation or "linear", described.outputs)

        def run(x: Tensor) -> Tensor:
            rows = x.shape[0]
            if out.rows != rows:
                out.resize(rows)
            self.library.sk_linear(linear, x.data_ptr(), out.address, rows)
            return out.tensor

        return run

    def embedding(self, weight: Weight) -> EmbeddingOp:
        if isinstance(weight, FloatWeight):
            return super().embedding(weight)
        linear = self.keep_structure(self._describe(Linear([weight])))

        def run(indices: Tensor) -> Tensor:
            # The kernel would read outside the matrix.
            if len(indices) and indices.numpy().view(numpy.uint64).max() >= weight.outputs:
                raise IndexError(f"an embedding of {weight.outputs} rows was asked for a row outside it")
            indices = indices.contiguous()
            out = torch.empty(len(indices), weight.inputs, dtype=torch.float32)
            self.library.sk_look_up(linear, indices.data_ptr(), out.data_ptr(), len(indices))
            return out

        return run

    def attention(self, spec: Attention) -> AttentionOp:
        return _CpuAttention(self, spec)

    def begin(self, spans: Spans) -> "_CpuMetadata":
        return _CpuMetadata(spans)

    def choose_tokens(self, logits: Tensor, request: SamplingRequest) -> Tensor:
        rows, vocab_size = logits.shape
        described = native.Sampling(thread_pool=self.thread_pool, rows=request.rows.ctypes.data, vocab_size=vocab_size)
        if request.counts is not None:
            described.counts = request.counts.data_ptr()
        if request.masks is not None:
            described.masks = request.masks.ctypes.data
            described.mask_bytes = request.masks.shape[1]
        if request.biases is not None:
            described.bias_indices = request.biases.indices.ctypes.data
            described.bias_values = request.biases.values.ctypes.data
            described.bias_count = len(request.biases.indices)
        tokens = torch.empty(rows, dtype=torch.int64)
        self.library.sk_choose_tokens(addressof(described), logits.data_ptr(), tokens.data_ptr(), rows)
        return tokens

    def _describe(self, spec: Linear) -> native.Linear:
        row_counts = [weight.outputs for weight in spec.weights]
        described = native.Linear(
            thread_pool=self.thread_pool,
            part_count=len(spec.weights),
            inputs=spec.weights[0].inputs,
            outputs=row_counts[0] if spec.gated else sum(row_counts),
            activation=native.ACTIVATIONS.index(spec.activation),
            gated=spec.gated,
            rounds_inputs=self.settings.rounds_activations,
        )
        for index, weight in enumerate(spec.weights):
            described.parts[index] = self._matrix(weight, spec.biases[index] if spec.biases else None)
        return described

    def _matrix(self, weight: Weight, bias: Tensor | None) -> native.Matrix:
        matrix = native.Matrix(bias=self.keep_floats(bias), rows=weight.outputs)
        if isinstance(weight, PackedWeight):
            matrix.packed = self._keep_packed(weight)
            return matrix
        values = self.place(weight.values)
        self._kept_alive.append(values)
        matrix.data = values.data_ptr()
        matrix.type = _WEIGHT_TYPES.index(values.dtype)
        matrix.stride = values.stride(0)
        return matrix

    def _keep_packed(self, weight: PackedWeight) -> int:
        scheme = weight.scheme
        self._kept_alive.append(weight)
        packed = native.Packed(
            width=weight.width,
            bits=scheme.bits,
            group=min(scheme.group or weight.width, weight.width),
            block=scheme.block,
            scale_type=list(SCALE_SIZES).index(scheme.scale_type),
            is_fp8=scheme.is_fp8,
            has_table=bool(scheme.table),
            table=scheme.table,
            **{name: tensor.data_ptr() for name, tensor in weight.tensors.items()},
        )
        return self.keep_structure(packed)


class _CpuMetadata:
    """A step's attention metadata. It owns the arrays that its structure points to."""

    def __init__(self, spans: Spans) -> None:
        self._table = spans.table.host
        first_entries = spans.seats * spans.table.width
        columns = [spans.first_rows[:-1], spans.lengths, spans.starts, first_entries]  # as Span in src/kv_cache.h
        self._spans = numpy.array(columns, numpy.int32).T.copy()
        self.rows = int(spans.first_rows[-1])
        self._structure = native.Step(
            spans=self._spans.ctypes.data, pages=self._table.ctypes.data, span_count=len(spans)
        )
        self.address = addressof(self._structure)


class _CpuAttention(AttentionOp):
    def __init__(self, backend: CpuBackend, spec: Attention) -> None:
        self._backend = backend
        self._out = backend.buffer("attention", spec.heads * spec.head_dim)
        self._structure = native.Attention(
            thread_pool=backend.thread_pool,
            query_norm=backend.keep_norm(spec.query_norm),
            key_norm=backend.keep_norm(spec.key_norm),
            rotary=backend.keep_floats(spec.rotary),
            rotary_dim=0 if spec.rotary is None else spec.rotary.shape[1],
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_dim=spec.head_dim,
            window=spec.window,
            rounds=backend.settings.rounds_activations,
            scale=spec.scale,
            softcap=spec.softcap,
        )
        self._address = addressof(self._structure)

    def allocate(self, pages: int) -> None:
        shape = (pages, self._backend.library.sk_page_words(self._address))
        self._cache = lazy_zeros(shape, torch.float32, torch.device("cpu"))
        self._structure.cache = self._cache.data_ptr()

    def __call__(self, qkv: Tensor, metadata: _CpuMetadata) -> Tensor:
        out = self._out
        if out.rows != metadata.rows:
            out.resize(metadata.rows)
        self._backend.library.sk_attention(self._address, metadata.address, qkv.data_ptr(), out.address)
        return out.tensor
