"""Attention as its definition reads, one sequence at a time: what every other back end must match."""

import torch
from torch import Tensor

from shard_kernels.eager import EagerAttention, EagerBackend, EagerStep, visible
from shard_kernels.interface import Attention, AttentionOp


class ReferenceBackend(EagerBackend):
    def attention(self, spec: Attention) -> AttentionOp:
        return _ReferenceAttention(self, spec)


class _ReferenceAttention(EagerAttention):
    def attend(self, queries: Tensor, step: EagerStep) -> Tensor:
        spec, results = self.spec, []
        for index, span in enumerate(step.spans):
            positions = torch.arange(span.start + span.length, device=queries.device)
            slots = step.slots_of(index, positions)
            keys, values = (
                cache[slots].float().repeat_interleave(spec.heads // spec.kv_heads, dim=1)
                for cache in (self.keys, self.values)
            )
            own = queries[step.first_rows[index] : step.first_rows[index + 1]].float()
            scores = torch.einsum("qhd,khd->hqk", own, keys) * spec.scale
            if spec.softcap:
                scores = spec.softcap * torch.tanh(scores / spec.softcap)
            allowed = visible(positions[span.start :, None], positions, spec.window)
            weights = scores.masked_fill(~allowed, -torch.inf).softmax(dim=-1)
            results.append(torch.einsum("hqk,khd->qhd", weights, values))
        return torch.cat(results).to(queries.dtype)
