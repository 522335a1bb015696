"""Packed products, the operations between products and the choice of tokens, as launches of Triton kernels."""

from functools import partial

import torch
import triton
from torch import Tensor

from shard_kernels.interface import Attention, EmbeddingOp, LinearOp, Norm
from shard_kernels.packed.weight import PackedWeight
from shard_kernels.paged import PagedMetadata
from shard_kernels.sampling.request import SamplingRequest
from shard_kernels.sampling.with_torch import add_biases
from shard_kernels.torch_ops import TorchOps
from shard_kernels.transfer import upload_array
from shard_kernels.triton import kernels, sampling_kernels
from shard_kernels.triton.packed import TritonMatrix

_WIDE_NORM = 4096  # from this block size on, a row gets twice the warps
_GATE_BLOCK = 1024
_PENALTY_BLOCK = 2048
_SAMPLING_BLOCK = 8192
_SAMPLING_WARPS = 16


class FusedOps(TorchOps):
    def __init__(self) -> None:
        self._compiled_products: set[tuple[object, ...]] = set()

    def add_and_normalize(self, norm: Norm, x: Tensor, delta: Tensor | None) -> Tensor:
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
        if activation not in ("silu", "gelu_tanh"):
            return super().gate(activation, x)
        width = x.shape[1] // 2
        out = x.new_empty(len(x), width)
        grid = (len(x), triton.cdiv(width, _GATE_BLOCK))
        kernels.gate[grid](x, out, WIDTH=width, GELU=activation == "gelu_tanh", BLOCK=_GATE_BLOCK)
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
        query_norm = spec.query_norm
        key_norm = spec.key_norm
        queries = qkv.new_empty(len(qkv), spec.heads, spec.head_dim)
        grid = (len(qkv), spec.heads + spec.kv_heads)
        kernels.rotate_and_cache[grid](
            qkv,
            queries,
            key_cache,
            value_cache,
            metadata.positions,
            metadata.slots,
            spec.rotary,
            query_norm.weight if query_norm else None,
            key_norm.weight if key_norm else None,
            key_norm.eps if key_norm else 0.0,
            HEADS=spec.heads,
            KV_HEADS=spec.kv_heads,
            DIM=spec.head_dim,
            ROTATED=0 if spec.rotary is None else spec.rotary.shape[1],
            NORMS=key_norm is not None,
            BLOCK_D=triton.next_power_of_2(spec.head_dim),
            num_warps=1,
        )
        return queries
