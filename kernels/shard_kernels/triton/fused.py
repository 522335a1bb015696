"""Packed products, experts, the operations between products and the choice of tokens, as launches of Triton kernels."""

from collections.abc import Hashable
from functools import partial

import torch
import triton
from torch import Tensor

from shard_kernels.experts.definition import Choices, Router
from shard_kernels.experts.stacks import StackedExperts
from shard_kernels.interface import (
    Attention,
    BackendSettings,
    DeltaNet,
    EmbeddingOp,
    ExpertsOp,
    LinearOp,
    Norm,
    RecurrentOp,
    RouterOp,
)
from shard_kernels.packed.weight import PackedWeight
from shard_kernels.paged import PagedMetadata
from shard_kernels.sampling.request import SamplingRequest
from shard_kernels.sampling.with_torch import add_biases
from shard_kernels.torch_ops import TorchOps, axis_of_each_column
from shard_kernels.transfer import upload_array
from shard_kernels.triton import kernels, sampling_kernels
from shard_kernels.triton.experts import TritonExperts, choose_experts
from shard_kernels.triton.packed import TritonMatrix
from shard_kernels.triton.recurrent import TritonDeltaNet

_WIDE_NORM = 4096  # from this block size on, a row gets twice the warps
_GATE_BLOCK = 1024
_PENALTY_BLOCK = 2048
_SAMPLING_BLOCK = 8192
_SAMPLING_WARPS = 16


class FusedOps(TorchOps):
    def __init__(self) -> None:
        self._compiled_products: set[Hashable] = set()

    def add_and_normalize(self, norm: Norm, x: Tensor, delta: Tensor | None) -> Tensor:
        if not x.is_contiguous() or (delta is not None and not delta.is_contiguous()):
            return super().add_and_normalize(norm, x, delta).contiguous()
        rows, width = x.shape
        block = triton.next_power_of_2(width)
        out = torch.empty_like(x)
        kernels.add_and_normalize[(rows,)](
            x,
            delta,
            norm.weight,
            norm.bias,
            out,
            norm.eps,
            WIDTH=width,
            ADD=delta is not None,
            CENTERED=norm.centered,
            BLOCK=block,
            num_warps=4 if block < _WIDE_NORM else 8,
        )
        return out

    def gate(self, activation: str | None, x: Tensor) -> Tensor:
        if activation not in ("silu", "gelu_tanh", "clamped_swiglu"):
            return super().gate(activation, x)
        width = x.shape[1] // 2
        out = x.new_empty(len(x), width)
        grid = (len(x), triton.cdiv(width, _GATE_BLOCK))
        kernels.gate[grid](x, out, WIDTH=width, ACTIVATION=activation, BLOCK=_GATE_BLOCK)
        return out

    def packed_product(self, weight: PackedWeight, dtype: torch.dtype) -> LinearOp:
        """The first matrix of each kind takes every path once, so that no request waits for the compiler."""
        matrix = TritonMatrix(weight)
        kind = (weight.scheme, weight.outputs, weight.inputs, weight.width, weight.order is None, dtype)
        if kind not in self._compiled_products:
            self._compiled_products.add(kind)
            for rows in matrix.rows_of_each_path:
                matrix.multiply(weight.codes.new_zeros(rows, weight.inputs, dtype=dtype))
        return matrix.multiply

    def packed_embedding(self, weight: PackedWeight, dtype: torch.dtype) -> EmbeddingOp:
        return partial(TritonMatrix(weight).look_up, dtype=dtype)

    def router(self, spec: Router) -> RouterOp:
        return partial(choose_experts, spec)

    def experts(self, experts: StackedExperts, settings: BackendSettings) -> ExpertsOp:
        """As with a packed matrix, the first layer of each kind takes every path once."""
        op = TritonExperts(experts, self.gate)
        if op.kind not in self._compiled_products:
            self._compiled_products.add(op.kind)
            for rows in op.rows_of_each_path:
                x = torch.zeros(rows, experts.down.outputs, dtype=settings.dtype, device=settings.device)
                weights = x.new_zeros(rows, experts.top_k, dtype=torch.float32)
                op(x, Choices(weights.int(), weights))
        return op

    def delta_net(self, spec: DeltaNet, settings: BackendSettings) -> RecurrentOp:
        return TritonDeltaNet(spec, settings)

    def choose_tokens(self, logits: Tensor, request: SamplingRequest) -> Tensor:
        rows, vocab_size = logits.shape
        words = upload_array(request.words, logits.device)
        if request.counts is not None or request.masks is not None:
            # What no row reads still gets a tensor of the right type, or the kernel would be compiled again.
            counts = words.view(torch.int16) if request.counts is None else request.counts
            masks = words.view(torch.uint8) if request.masks is None else upload_array(request.masks, logits.device)
            sampling_kernels.penalize_and_mask[(rows, triton.cdiv(vocab_size, _PENALTY_BLOCK))](
                logits, words, counts, masks, masks.shape[1], VOCAB=vocab_size, BLOCK=_PENALTY_BLOCK
            )
        if request.biases is not None:
            add_biases(logits, request.biases)
        tokens = logits.new_empty(rows, dtype=torch.int64)
        sampling_kernels.choose_tokens[(rows,)](
            logits, words, tokens, VOCAB=vocab_size, BLOCK=_SAMPLING_BLOCK, num_warps=_SAMPLING_WARPS
        )
        return tokens

    def rotate_and_cache(
        self, spec: Attention, qkv: Tensor, key_cache: Tensor, value_cache: Tensor, metadata: PagedMetadata
    ) -> Tensor:
        norms = (spec.query_norm, spec.key_norm, spec.value_norm)
        has_axes = spec.rotary is not None and bool(spec.rotary_axes)
        heads, key_heads, value_heads = spec.input_heads
        queries = qkv.new_empty(len(qkv), heads, spec.head_dim)
        kernels.rotate_and_cache[(len(qkv), heads + key_heads)](
            qkv.contiguous(),
            queries,
            key_cache,
            value_cache,
            metadata.rotary_positions if has_axes else metadata.positions,
            metadata.slots,
            spec.rotary,
            axis_of_each_column(spec.rotary_axes, qkv.device) if has_axes else None,
            *(norm.weight if norm else None for norm in norms),
            next((norm.eps for norm in norms if norm), 0.0),
            HEADS=heads,
            KEY_HEADS=key_heads,
            VALUE_HEADS=value_heads,
            DIM=spec.head_dim,
            ROTATED=0 if spec.rotary is None else spec.rotary.shape[1],
            BLOCK_D=triton.next_power_of_2(spec.head_dim),
            num_warps=1,
        )
        return queries
