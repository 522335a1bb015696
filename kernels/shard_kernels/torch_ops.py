"""The operations around attention and the float product, in plain PyTorch. Triton has a fused version of most."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shard_kernels.experts.definition import Router, choose_experts
from shard_kernels.experts.stacks import StackedExperts
from shard_kernels.experts.with_torch import TiledExperts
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
from shard_kernels.recurrent.with_torch import ChunkedDeltaNet
from shard_kernels.sampling import with_torch
from shard_kernels.sampling.request import SamplingRequest
from shard_kernels.torch_matrix import TorchMatrix
from shard_kernels.weights import FloatWeight

_SLAB_ELEMENTS = 1 << 24  # of a matrix, that are widened at a time

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
}
SWIGLU_LIMIT = 7.0
SWIGLU_SLOPE = 1.702


class TorchOps:
    def add_and_normalize(self, norm: Norm, x: Tensor, delta: Tensor | None) -> Tensor:
        if delta is not None:
            x += delta
        if norm.centered:
            return functional.layer_norm(x.float(), norm.weight.shape, norm.weight, norm.bias, norm.eps).to(x.dtype)
        return functional.rms_norm(x.float(), norm.weight.shape, norm.weight, norm.eps).to(x.dtype)

    def gate(self, activation: str | None, x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        if activation == "clamped_swiglu":
            first = first.clamp(max=SWIGLU_LIMIT)
            return first * (SWIGLU_SLOPE * first).sigmoid() * (second.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)
        return ACTIVATIONS[activation](first) * second

    def narrow_product(self, weight: FloatWeight, x: Tensor) -> Tensor:
        """Reads 16-bit weights as they are. cuBLAS sums in float32, so a card with slow 16-bit arithmetic uses none."""
        return functional.linear(x.to(weight.values.dtype), weight.values).to(x.dtype)

    def widening_product(self, weight: FloatWeight, x: Tensor) -> Tensor:
        """For weights that are kept in a narrower type than the arithmetic. It widens a slab of rows at a time."""
        slab_rows = max(1, _SLAB_ELEMENTS // weight.inputs)
        results = []
        for start in range(0, weight.outputs, slab_rows):
            slab = weight.values[start : start + slab_rows]
            results.append(functional.linear(x, slab.to(x.dtype)))
        return torch.cat(results, dim=1)

    def packed_product(self, weight: PackedWeight, dtype: torch.dtype) -> LinearOp:
        """For inputs of that type. From its first call on, a CUDA graph can capture it."""
        return TorchMatrix(weight).multiply

    def packed_embedding(self, weight: PackedWeight, dtype: torch.dtype) -> EmbeddingOp:
        return lambda indices: weight.decode_rows(indices).to(dtype).contiguous()

    def router(self, spec: Router) -> RouterOp:
        return partial(choose_experts, spec)

    def experts(self, experts: StackedExperts, settings: BackendSettings) -> ExpertsOp:
        return TiledExperts(experts, self.gate, settings)

    def delta_net(self, spec: DeltaNet, settings: BackendSettings) -> RecurrentOp:
        return ChunkedDeltaNet(spec, settings)

    def choose_tokens(self, logits: Tensor, request: SamplingRequest) -> Tensor:
        return with_torch.choose_tokens(logits, request)

    def rotate_and_cache(
        self, spec: Attention, qkv: Tensor, key_cache: Tensor, value_cache: Tensor, metadata: Any
    ) -> Tensor:
        """Normalises and rotates the heads, caches keys and values, and returns the queries."""
        heads = qkv.view(len(qkv), -1, spec.head_dim)
        queries, keys, values = heads.split_with_sizes(spec.input_heads, dim=1)
        if spec.query_norm:
            queries = self.add_and_normalize(spec.query_norm, queries, None)
        if spec.key_norm:
            keys = self.add_and_normalize(spec.key_norm, keys, None)
        if spec.value_norm:
            values = self.add_and_normalize(spec.value_norm, values, None)
        if spec.rotary is not None:
            angles = _angles(spec.rotary, spec.rotary_axes, metadata)[:, None]
            queries = _rotate(queries, angles)
            keys = _rotate(keys, angles)
        if not spec.queries_only:
            key_cache[metadata.slots] = keys
            if not spec.latent_dim:
                value_cache[metadata.slots] = values
        return queries


def _angles(rotary: Tensor, axes: tuple[int, ...], metadata: Any) -> Tensor:
    if not axes:
        return rotary.index_select(0, metadata.positions)
    positions = metadata.rotary_positions[axis_of_each_column(axes, rotary.device)]
    return rotary.gather(0, positions.T.long())


@cache
def axis_of_each_column(axes: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(axes * 2).to(device)


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.chunk(2, dim=-1)
    rotated = angles.shape[-1]
    first, second = heads[..., :rotated].float().chunk(2, dim=-1)
    turned = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
    return torch.cat([turned.to(heads.dtype), heads[..., rotated:]], dim=-1)
