"""Attention as its definition reads, one sequence at a time: what every other back end must match."""

import torch
from torch import Tensor

from shard_kernels.eager import EagerAttention, EagerBackend, EagerMetadata, visible
from shard_kernels.interface import Attention, AttentionOp


class ReferenceBackend(EagerBackend):
    def attention(self, spec: Attention) -> AttentionOp:
        return _ReferenceAttention(self, spec)


class _ReferenceAttention(EagerAttention):
    def attend(self, queries: Tensor, step: EagerMetadata) -> Tensor:
        results = []
        for index in range(len(step.spans)):
            own_queries = queries[step.first_rows[index] : step.first_rows[index + 1]]
            results.append(self._attend_sequence(own_queries.float(), step, index))
        return torch.cat(results).to(queries.dtype)

    def _attend_sequence(self, queries: Tensor, step: EagerMetadata, index: int) -> Tensor:
        spec = self.spec
        span = step.spans[index]
        key_positions = torch.arange(span.start + span.length, device=queries.device)
        query_positions = key_positions[span.start :]
        slots = step.slots_of(index, key_positions)
        group = spec.heads // spec.kv_heads
        keys = self.keys[slots].float().repeat_interleave(group, dim=1)
        values = self.values[slots].float().repeat_interleave(group, dim=1)

        scores = torch.einsum("qhd,khd->hqk", queries, keys) * spec.scale
        if spec.softcap:
            scores = spec.softcap * torch.tanh(scores / spec.softcap)
        allowed = visible(query_positions[:, None], key_positions, spec.window)
        weights = scores.masked_fill(~allowed, -torch.inf).softmax(dim=-1)
        return torch.einsum("hqk,khd->qhd", weights, values)
