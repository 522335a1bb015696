"""Attention through torch's scaled_dot_product_attention, on CUDA and CPU alike.

Three things keep SDPA right and on its fused kernels:

- The query heads of a KV head are folded into the query axis. `enable_gqa` with a mask takes the quadratic path.
- The mask is explicit. `is_causal` aligns to the first key, which is wrong when earlier keys are cached.
- Padding repeats one of the sequence's own slots. A mask does not hide a NaN that another sequence left behind.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from shard_kernels.eager import EagerAttention, EagerBackend, EagerMetadata, visible
from shard_kernels.experts.definition import Experts
from shard_kernels.experts.with_torch import multiply_on_the_host
from shard_kernels.interface import Attention, AttentionOp, BackendSettings, ExpertsOp
from shard_kernels.page_table import Spans
from shard_kernels.transfer import upload

_MAX_GATHERED_KEYS = 1 << 16  # cached tokens that are copied out for one call
_MAX_QUERIES = 256  # tokens of one sequence in one call, which bounds the mask
_MAX_FOLDED_QUERIES = 4096  # and the same for its tokens times the heads that share a KV head
_FEW_KEYS = 256  # padding up to this many keys costs less than another call
_MASK_ALIGNMENT = 16  # the memory-efficient kernel wants the rows of a mask aligned
_CHUNK_KEYS = 1024
_LOWEST_SCORE = -1e30  # unlike minus infinity, it keeps a fully masked chunk finite


class _Pattern(NamedTuple):
    """All that a layer's calls depend on, apart from the step."""

    window: int
    sees_ahead: bool
    max_queries: int


@dataclass(frozen=True)
class _QueryBlock:
    """Consecutive tokens of one sequence that go through SDPA together."""

    seat: int
    first_row: int
    start: int  # the position of its first token
    length: int
    first_key: int  # the earliest position that any of its tokens can see
    last_key: int  # and the latest

    @property
    def key_count(self) -> int:
        return self.last_key + 1 - self.first_key


@dataclass(frozen=True)
class _SdpaCall:
    """Blocks with equally many queries, padded to the same number of keys."""

    rows: Tensor  # [blocks, queries]
    slots: Tensor  # [blocks, keys]
    allowed: Callable[[], Tensor]  # gives booleans [blocks, queries, keys]

    def mask(self, queries_per_kv_head: int, dtype: torch.dtype) -> Tensor:
        """What is added to the scores, as [blocks, 1, queries * queries_per_kv_head, keys].

        It is made anew for each layer, since all of a step's masks at once can take gigabytes.
        """
        allowed = self.allowed()
        mask = torch.full_like(allowed, -torch.inf, dtype=dtype).masked_fill_(allowed, 0)
        for_each_head = mask[:, None, :, None].expand(-1, -1, -1, queries_per_kv_head, -1)
        return for_each_head.flatten(2, 3).contiguous()


class _SdpaMetadata(EagerMetadata):
    def __init__(self, spans: Spans, settings: BackendSettings) -> None:
        super().__init__(spans, settings)
        self._calls: dict[_Pattern, list[_SdpaCall]] = {}

    def calls(self, pattern: _Pattern) -> list[_SdpaCall]:
        """They are worked out once for all layers with that pattern."""
        if pattern not in self._calls:
            self._calls[pattern] = [self._call(bucket, pattern) for bucket in _buckets(self._blocks(pattern))]
        return self._calls[pattern]

    def _blocks(self, pattern: _Pattern) -> Iterator[_QueryBlock]:
        spans = self.spans
        last_keys = spans.last_keys if pattern.sees_ahead else spans.positions
        columns = (spans.seats, spans.first_rows[:-1], spans.starts, spans.lengths)
        for seat, first_row, span_start, span_length in zip(*(column.tolist() for column in columns), strict=True):
            for offset in range(0, span_length, pattern.max_queries):
                start = span_start + offset
                length = min(pattern.max_queries, span_length - offset)
                first_key = max(0, start + 1 - pattern.window) if pattern.window else 0
                last_key = int(last_keys[first_row + offset + length - 1])
                yield _QueryBlock(seat, first_row + offset, start, length, first_key, last_key)

    def _call(self, bucket: list[_QueryBlock], pattern: _Pattern) -> _SdpaCall:
        numbers = [[block.seat, block.first_row, block.start, block.first_key, block.last_key] for block in bucket]
        table = upload(numbers, torch.int64, self.slots.device)
        seats, first_rows, starts, first_keys, last_keys = table[:, :, None].unbind(1)
        longest = bucket[0]
        padded_key_count = ceil(longest.key_count / _MASK_ALIGNMENT) * _MASK_ALIGNMENT
        query_offsets = torch.arange(longest.length, device=table.device)
        query_positions = starts + query_offsets
        key_positions = first_keys + torch.arange(padded_key_count, device=table.device)
        rows = first_rows + query_offsets
        last_visible = self.last_keys[rows][:, :, None] if pattern.sees_ahead else None
        allowed = partial(visible, query_positions[:, :, None], key_positions[:, None], pattern.window, last_visible)
        slots = self.slots_of(seats, key_positions.minimum(last_keys))  # padding repeats the last key
        # Single tokens keep theirs for all layers. A prompt's would grow with its tokens times its context.
        return _SdpaCall(rows, slots, cache(allowed) if longest.length == 1 else allowed)


def _buckets(blocks: Iterable[_QueryBlock]) -> Iterator[list[_QueryBlock]]:
    """Groups the blocks by call. The first of each bucket has the most keys."""
    bucket: list[_QueryBlock] = []
    for block in sorted(blocks, key=lambda each: (each.length, -each.key_count)):
        if bucket and not _may_join(bucket, block):
            yield bucket
            bucket = []
        bucket.append(block)
    yield bucket


def _may_join(bucket: list[_QueryBlock], block: _QueryBlock) -> bool:
    """Only single tokens share a call, and only with contexts so similar that padding at most doubles the work."""
    padded_keys = bucket[0].key_count
    is_similar = padded_keys <= max(2 * block.key_count, _FEW_KEYS)
    has_room = (len(bucket) + 1) * padded_keys <= _MAX_GATHERED_KEYS
    return block.length == 1 and is_similar and has_room


class SdpaBackend(EagerBackend):
    def attention(self, spec: Attention) -> AttentionOp:
        return _SdpaAttention(self, spec)

    def experts(self, spec: Experts) -> ExpertsOp:
        if self.settings.device.type != "cpu":
            return super().experts(spec)
        return partial(multiply_on_the_host, [self.one_expert(each, spec.activation) for each in spec.experts])

    def begin(self, spans: Spans) -> _SdpaMetadata:
        return _SdpaMetadata(spans, self.settings)


class _SdpaAttention(EagerAttention):
    def attend(self, queries: Tensor, step: _SdpaMetadata) -> Tensor:
        spec = self.spec
        queries_per_kv_head = spec.heads // spec.kv_heads
        max_queries = min(_MAX_QUERIES, ceil(_MAX_FOLDED_QUERIES / queries_per_kv_head))
        out = queries.new_empty(len(queries), spec.heads, spec.value_dim)
        for call in step.calls(_Pattern(spec.window, spec.sees_ahead, max_queries)):
            mask = call.mask(queries_per_kv_head, queries.dtype)
            folded = _swap_queries_and_heads(queries[call.rows], queries_per_kv_head)
            keys = self.keys[call.slots].transpose(1, 2)
            # The fused kernels want values as wide as keys, so a latent's result is cut to size afterwards.
            values = keys if spec.latent_dim else self.values[call.slots].transpose(1, 2)
            if spec.softcap or spec.sinks is not None:
                result = _attend_by_chunks(folded, keys, values, mask, spec)
            else:
                result = scaled_dot_product_attention(folded, keys, values, mask, scale=spec.scale)
            out[call.rows] = _swap_queries_and_heads(result[..., -spec.value_dim :], queries_per_kv_head)
        return out


def _swap_queries_and_heads(x: Tensor, queries_per_kv_head: int) -> Tensor:
    """Turns either of these shapes into the other.

    [blocks, queries, kv_heads * queries_per_kv_head, head_dim]
    [blocks, kv_heads, queries * queries_per_kv_head, head_dim]
    """
    return torch.unflatten(x, 2, (-1, queries_per_kv_head)).transpose(1, 2).flatten(2, 3)


def _attend_by_chunks(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, spec: Attention) -> Tensor:
    """SDPA can neither cap scores nor add a sink. This takes the keys a chunk at a time, with an online softmax."""
    scaled = queries.float() * (spec.scale / (spec.softcap or 1))
    weighted_values = torch.zeros_like(scaled)
    if spec.sinks is None:
        weight_sum = torch.zeros_like(scaled[..., :1])
        running_max = torch.full_like(weight_sum, _LOWEST_SCORE)
    else:
        weight_sum = torch.ones_like(scaled[..., :1])
        running_max = spec.sinks.view(spec.kv_heads, -1, 1).repeat(1, queries.shape[2] * spec.kv_heads // spec.heads, 1)
    for start in range(0, keys.shape[2], _CHUNK_KEYS):
        chunk = slice(start, start + _CHUNK_KEYS)
        scores = scaled @ keys[:, :, chunk].float().mT
        if spec.softcap:
            scores.tanh_().mul_(spec.softcap)
        scores.add_(mask[..., chunk])
        new_max = running_max.maximum(scores.amax(dim=-1, keepdim=True))
        weights = scores.sub_(new_max).exp_()
        decay = (running_max - new_max).exp()
        weight_sum = weight_sum * decay + weights.sum(dim=-1, keepdim=True)
        weighted_values = weighted_values * decay + weights @ values[:, :, chunk].float()
        running_max = new_max
    return (weighted_values / weight_sum).to(queries.dtype)
