"""The small steps between matrix products, and the int8 product, each as one launch."""

import torch
import triton
from torch import Tensor

from shard_kernels.eager import EagerAttention, SmallSteps
from shard_kernels.interface import Norm
from shard_kernels.paged import PagedStep
from shard_kernels.triton import kernels

_GATE_BLOCK = 1024
_MOST_INT8_ROWS = 256


class FusedSteps(SmallSteps):
    def normalize(self, norm: Norm, x: Tensor, delta: Tensor | None) -> Tensor:
        out, block = torch.empty_like(x), triton.next_power_of_2(x.shape[1])
        kernels.add_and_normalize[(len(x),)](
            x, delta, norm.weight, norm.bias, out, norm.eps,
            WIDTH=x.shape[1], ADD=delta is not None, CENTERED=norm.centered, BLOCK=block,
            num_warps=4 if block < 4096 else 8,
        )  # fmt: skip
        return out

    def gate(self, activation: str | None, x: Tensor) -> Tensor:
        if activation not in ("silu", "gelu_tanh"):
            return super().gate(activation, x)
        out = x.new_empty(len(x), width := x.shape[1] // 2)
        grid = (len(x), triton.cdiv(width, _GATE_BLOCK))
        kernels.gate[grid](x, out, WIDTH=width, GELU=activation == "gelu_tanh", BLOCK=_GATE_BLOCK)
        return out

    def widening_product(self, x: Tensor, weight: Tensor, scales: Tensor | None) -> Tensor:
        if scales is None or len(x) > _MOST_INT8_ROWS:  # with more rows, cuBLAS repays a widened copy
            return super().widening_product(x, weight, scales)
        out, tile = x.new_empty(len(x), len(weight)), 16 if len(x) <= 16 else 64
        kernels.int8_product[(triton.cdiv(len(weight), 32), triton.cdiv(len(x), tile))](
            x,
            weight,
            scales,
            out,
            len(x),
            INPUTS=x.shape[1],
            OUTPUTS=len(weight),
            BLOCK_M=tile,
            BLOCK_N=32,
            BLOCK_K=128,
        )
        return out

    def admit(self, op: EagerAttention, qkv: Tensor, step: PagedStep) -> Tensor:
        spec = op.spec
        norms = (
            (spec.query_norm.weight, spec.key_norm.weight, spec.key_norm.eps)
            if spec.query_norm and spec.key_norm
            else None
        )
        queries = qkv.new_empty(len(qkv), spec.heads, spec.head_dim)
        kernels.admit[(len(qkv), spec.heads + spec.kv_heads)](
            qkv, queries, op.keys, op.values, step.positions, step.slots, spec.rotary, *(norms or (None, None, 0.0)),
            HEADS=spec.heads, KV_HEADS=spec.kv_heads, DIM=spec.head_dim, NORMS=norms is not None,
            ROTATED=0 if spec.rotary is None else spec.rotary.shape[1], BLOCK_D=triton.next_power_of_2(spec.head_dim),
            num_warps=1,
        )  # fmt: skip
        return queries
