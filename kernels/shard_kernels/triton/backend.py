"""Attention through our paged Triton kernel, for what FlashAttention cannot do."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from shard_kernels.eager import EagerAttention, EagerBackend
from shard_kernels.interface import Attention, AttentionOp, Span
from shard_kernels.paged import PagedStep
from shard_kernels.triton import kernels

_SMALL_TILE = 16  # the least that the tensor cores take
_MAX_SPLITS = 32
_KEYS_PER_SPLIT = 256
_PROGRAMS_TO_FILL_A_GPU = 512


class TritonBackend(EagerBackend):
    replayable = True

    def attention(self, spec: Attention) -> AttentionOp:
        return _TritonAttention(self, spec)

    def begin(self, spans: Sequence[Span], max_keys: int = 0) -> PagedStep:
        return PagedStep(spans, self.settings, max_keys)


class _TritonAttention(EagerAttention):
    def attend(self, queries: Tensor, step: PagedStep) -> Tensor:
        return attend(self, queries, step)


def attend(op: EagerAttention, queries: Tensor, step: PagedStep) -> Tensor:
    spec = op.spec
    group, block_d = spec.heads // spec.kv_heads, max(16, triton.next_power_of_2(spec.head_dim))
    # Blocks are sized for the 99 KB of shared memory that the smallest supported cards have.
    large_tile = 64 if block_d <= 128 else 32
    decoding = max(step.lengths) * group <= max(_SMALL_TILE, group)
    tile = _SMALL_TILE if decoding else large_tile
    tiles, splits = step.tiles(group, tile), 1
    if decoding:  # a few long sequences would leave most of the GPU idle
        keys = min(step.max_keys, spec.window or step.max_keys)
        wanted = _PROGRAMS_TO_FILL_A_GPU // (len(tiles) * spec.kv_heads)
        splits = max(1, min(_MAX_SPLITS, wanted, keys // _KEYS_PER_SPLIT))

    out = parts = queries.new_empty(queries.shape)
    log_sums = None
    if splits > 1:
        log_sums = queries.new_empty(len(queries), spec.heads, splits, dtype=torch.float32)
        parts = log_sums.new_empty(*log_sums.shape, spec.head_dim)
    kernels.paged_attention[(len(tiles), spec.kv_heads, splits)](
        queries, op.keys, op.values, parts, log_sums, tiles, step.first_rows, step.key_counts, step.page_table,
        queries.stride(0), step.page_table.stride(0), spec.scale,
        KV_HEADS=spec.kv_heads, GROUP=group, DIM=spec.head_dim, PAGE=op.settings.page_size, WINDOW=spec.window,
        SOFTCAP=spec.softcap, SPLIT=splits > 1, BLOCK_Q=tile, BLOCK_K=large_tile, BLOCK_D=block_d, num_stages=2,
    )  # fmt: skip
    if splits > 1:
        grid = (len(queries) * spec.heads,)
        kernels.merge_splits[grid](
            parts, log_sums, out, splits, DIM=spec.head_dim, BLOCK_S=_MAX_SPLITS, BLOCK_D=block_d
        )
    return out
