"""Binds operations to the C++ kernels. A token's result is bit-identical in any batch and with any thread count."""

from collections.abc import Sequence
from ctypes import addressof

import numpy
import torch
from torch import Tensor

from shard_kernels.cpu import native
from shard_kernels.cpu.adapters import CpuAdaptableLinear, CpuAdapterRows
from shard_kernels.cpu.binding import Binding
from shard_kernels.cpu.mixers import CpuAttention, CpuDeltaNet, CpuMetadata
from shard_kernels.experts.definition import Choices, Experts, Router
from shard_kernels.interface import (
    AdaptableLinear,
    Attention,
    AttentionOp,
    Backend,
    BackendSettings,
    DeltaNet,
    EmbeddingOp,
    ExpertsOp,
    Linear,
    LinearOp,
    Norm,
    NormOp,
    RecurrentOp,
    RouterOp,
    layers_of_expert,
)
from shard_kernels.packed.scheme import SCALE_SIZES
from shard_kernels.packed.weight import PackedWeight
from shard_kernels.page_table import Integers, Spans
from shard_kernels.sampling.request import SamplingRequest
from shard_kernels.weights import FloatWeight, Weight


class CpuBackend(Backend):
    def __init__(self, settings: BackendSettings) -> None:
        super().__init__(settings)
        self._binding = Binding(settings)
        self.library = self._binding.library

    def place(self, weight: Tensor) -> Tensor:
        """The kernels read a mapped file in place, if its type is theirs and each row is contiguous."""
        if weight.is_floating_point() and weight.dtype not in native.WEIGHT_TYPES:
            weight = weight.float()
        return weight if weight.stride(1) == 1 else weight.contiguous()

    def norm(self, spec: Norm) -> NormOp:
        norm = self._binding.keep_norm(spec)
        out = self._binding.buffer("norm", len(spec.weight))

        def run(x: Tensor, delta: Tensor | None) -> Tensor:
            rows = x.shape[0]
            if out.rows != rows:
                out.resize(rows)
            self.library.sk_norm(norm, x.data_ptr(), None if delta is None else delta.data_ptr(), out.address, rows)
            return out.tensor

        return run

    def adaptable_linear(self, spec: Linear) -> AdaptableLinear:
        described = self._describe(spec)
        linear = self._binding.keep_structure(described)
        out = self._binding.buffer(spec.activation or "linear", described.outputs)

        def run(x: Tensor) -> Tensor:
            rows = x.shape[0]
            if out.rows != rows:
                out.resize(rows)
            self.library.sk_linear(linear, x.data_ptr(), out.address, rows)
            return out.tensor

        return CpuAdaptableLinear(self._binding, linear, out, run)

    def _packed_embedding(self, weight: PackedWeight) -> EmbeddingOp:
        linear = self._binding.keep_structure(self._describe(Linear([weight])))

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
        return CpuAttention(self._binding, spec)

    def head_linear(self, weights: Tensor) -> LinearOp:
        heads, outputs, _ = weights.shape
        described = native.HeadLinear(
            thread_pool=self._binding.thread_pool,
            heads=self._keep_linears([Linear([FloatWeight(head)]) for head in weights]),
            head_count=heads,
        )
        head_linear = self._binding.keep_structure(described)
        out = self._binding.buffer("head_linear", heads * outputs)

        def run(x: Tensor) -> Tensor:
            x = x.contiguous()
            rows = x.shape[0]
            if out.rows != rows:
                out.resize(rows)
            self.library.sk_head_linear(head_linear, x.data_ptr(), out.address, rows)
            return out.tensor

        return run

    def router(self, spec: Router) -> RouterOp:
        _check_router(spec)
        logits = self._describe(Linear([FloatWeight(spec.weight)], [] if spec.bias is None else [spec.bias]))
        logits.rounds_inputs = False  # a small error in a logit may change the choice
        described = native.Router(
            logits=self._binding.keep_structure(logits),
            choice_bias=self._binding.keep_floats(spec.choice_bias),
            scales=self._binding.keep_floats(spec.scales),
            top_k=spec.top_k,
            is_softmax=spec.scoring == "softmax",
            groups=spec.groups,
            top_groups=spec.top_groups,
            renormalizes=spec.renormalizes,
        )
        router = self._binding.keep_structure(described)
        experts = self._binding.buffer("chosen experts", spec.top_k, torch.int32)
        weights = self._binding.buffer("weights of experts", spec.top_k)

        def run(x: Tensor) -> Choices:
            x = x.contiguous()
            rows = x.shape[0]
            if experts.rows != rows:
                experts.resize(rows)
                weights.resize(rows)
            self.library.sk_route(router, x.data_ptr(), experts.address, weights.address, rows)
            return Choices(experts.tensor, weights.tensor)

        return run

    def experts(self, spec: Experts) -> ExpertsOp:
        layers = [layers_of_expert(each, spec.activation) for each in spec.experts]
        count = len(spec.experts)
        described = native.Experts(
            thread_pool=self._binding.thread_pool,
            ups=self._keep_linears([up for up, _ in layers]),
            downs=self._keep_linears([down for _, down in layers]),
            count=count,
            top_k=spec.top_k,
        )
        mixture = self._binding.keep_structure(described)
        out = self._binding.buffer("experts", spec.experts[0].down.outputs)

        def run(x: Tensor, choices: Choices) -> Tensor:
            x = x.contiguous()
            experts = choices.experts.contiguous()
            weights = choices.weights.contiguous()
            rows = x.shape[0]
            if out.rows != rows:
                out.resize(rows)
            addresses = (x.data_ptr(), experts.data_ptr(), weights.data_ptr(), out.address)
            if not self.library.sk_experts(mixture, *addresses, rows):
                raise IndexError(f"a mixture of {count} experts was asked for an expert outside it")
            return out.tensor

        return run

    def delta_net(self, spec: DeltaNet) -> RecurrentOp:
        return CpuDeltaNet(self._binding, spec)

    def begin(self, spans: Spans) -> CpuMetadata:
        return CpuMetadata(spans)

    def begin_adapted(self, slots: Integers) -> CpuAdapterRows:
        return CpuAdapterRows(slots)

    def choose_tokens(self, logits: Tensor, request: SamplingRequest) -> Tensor:
        rows, vocab_size = logits.shape
        described = native.Sampling(
            thread_pool=self._binding.thread_pool, rows=request.rows.ctypes.data, vocab_size=vocab_size
        )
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

    def _keep_linears(self, specs: Sequence[Linear]) -> int:
        """The address of an array of their descriptions."""
        array = (native.Linear * len(specs))(*map(self._describe, specs))
        self._binding.keep(array)
        return addressof(array)

    def _describe(self, spec: Linear) -> native.Linear:
        row_counts = [weight.outputs for weight in spec.weights]
        described = native.Linear(
            thread_pool=self._binding.thread_pool,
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
        matrix = native.Matrix(bias=self._binding.keep_floats(bias), rows=weight.outputs)
        if isinstance(weight, PackedWeight):
            matrix.packed = self._keep_packed(weight)
            return matrix
        values = self.place(weight.values)
        self._binding.keep(values)
        matrix.data = values.data_ptr()
        matrix.type = native.WEIGHT_TYPES.index(values.dtype)
        matrix.stride = values.stride(0)
        return matrix

    def _keep_packed(self, weight: PackedWeight) -> int:
        scheme = weight.scheme
        self._binding.keep(weight)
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
        return self._binding.keep_structure(packed)


def _check_router(spec: Router) -> None:
    """With any of these faults, the kernel would read outside its scores."""
    count = len(spec.weight)
    if not 1 <= spec.top_k <= count:
        raise ValueError(f"a router cannot choose {spec.top_k} of {count} experts")
    if spec.top_groups < spec.groups and (count % spec.groups or count < 2 * spec.groups):
        raise ValueError(f"{count} experts do not form {spec.groups} equal groups of at least two")
