"""Attention, experts and packed products as their definitions read: what every other back end must match."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from shard_kernels.eager import EagerAttention, EagerBackend, EagerMetadata, visible
from shard_kernels.experts.definition import Choices, Experts
from shard_kernels.interface import Attention, AttentionOp, DeltaNet, ExpertsOp, LinearOp, RecurrentOp
from shard_kernels.packed.scheme import PANEL
from shard_kernels.packed.weight import PackedWeight
from shard_kernels.recurrent.definition import PlainDeltaNet

_SLAB_ELEMENTS = 1 << 24  # of a packed matrix, that are decoded at a time


class ReferenceBackend(EagerBackend):
    def attention(self, spec: Attention) -> AttentionOp:
        return _ReferenceAttention(self, spec)

    def experts(self, spec: Experts) -> ExpertsOp:
        return partial(_mix_experts, [self.one_expert(each, spec.activation) for each in spec.experts])

    def delta_net(self, spec: DeltaNet) -> RecurrentOp:
        return PlainDeltaNet(spec, self.settings)

    def _packed_product(self, weight: PackedWeight) -> LinearOp:
        return partial(_multiply_by_decoded, weight)


def _mix_experts(experts: Sequence[LinearOp], x: Tensor, choices: Choices) -> Tensor:
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in sorted(set(choices.experts.flatten().tolist())):
        rows, places = (choices.experts == expert).nonzero(as_tuple=True)
        out.index_add_(0, rows, experts[expert](x[rows]) * choices.weights[rows, places, None])
    return out.to(x.dtype)


def _multiply_by_decoded(weight: PackedWeight, x: Tensor) -> Tensor:
    arranged = weight.arrange(x)
    slab_panels = max(1, _SLAB_ELEMENTS // (weight.width * PANEL))
    results = []
    for start in range(0, len(weight.codes), slab_panels):
        slab = weight.decode_panels(slice(start, start + slab_panels))
        results.append(arranged @ slab.to(x.dtype).T)
    return torch.cat(results, dim=1)[:, : weight.outputs].contiguous()


class _ReferenceAttention(EagerAttention):
    def attend(self, queries: Tensor, step: EagerMetadata) -> Tensor:
        results = []
        for index, own_queries in enumerate(queries.split_with_sizes(step.spans.lengths.tolist())):
            results.append(self._attend_sequence(own_queries.float(), step, index))
        return torch.cat(results).to(queries.dtype)

    def _attend_sequence(self, queries: Tensor, step: EagerMetadata, index: int) -> Tensor:
        spec = self.spec
        start = int(step.spans.starts[index])
        first_key = max(0, start + 1 - spec.window) if spec.window else 0  # earlier pages may have been given away
        key_positions = torch.arange(first_key, start + len(queries), device=queries.device)
        query_positions = key_positions[start - first_key :]
        first_row = int(step.spans.first_rows[index])
        last_keys = step.last_keys[first_row : first_row + len(queries), None] if spec.sees_ahead else None
        slots = step.slots_of(int(step.spans.seats[index]), key_positions)
        keys = self.keys[slots].float()
        values = self.values[slots].float()
        by_kv_head = (spec.kv_heads, -1)

        scores = torch.einsum("qhgd,khd->hgqk", torch.unflatten(queries, 1, by_kv_head), keys).flatten(0, 1)
        scores = scores * spec.scale
        if spec.softcap:
            scores = spec.softcap * torch.tanh(scores / spec.softcap)
        allowed = visible(query_positions[:, None], key_positions, spec.window, last_keys)
        scores = scores.masked_fill(~allowed, -torch.inf)
        if spec.sinks is not None:
            scores = torch.cat([scores, spec.sinks[:, None, None].expand(-1, len(queries), 1)], dim=-1)
        weights = scores.softmax(dim=-1)[:, :, : len(keys)]
        return torch.einsum("hgqk,khd->qhgd", torch.unflatten(weights, 0, by_kv_head), values).flatten(1, 2)
