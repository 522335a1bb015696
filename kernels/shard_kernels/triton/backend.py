"""Attention through our paged Triton kernel, for what FlashAttention cannot do."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from shard_kernels.eager import EagerAttention, EagerBackend
from shard_kernels.interface import Attention, AttentionOp, Span
from shard_kernels.paged import PagedMetadata
from shard_kernels.triton import kernels

_MIN_BLOCK = 16  # the least that the tensor cores take, in any dimension
_MAX_SPLITS = 32
_KEYS_PER_SPLIT = 256
_PROGRAMS_TO_FILL_A_GPU = 512


class TritonBackend(EagerBackend):
    replayable = True

    def attention(self, spec: Attention) -> AttentionOp:
        return _TritonAttention(self, spec)

    def begin(self, spans: Sequence[Span], max_keys: int = 0) -> PagedMetadata:
        return PagedMetadata(spans, self.settings, max_keys)


class _TritonAttention(EagerAttention):
    def attend(self, queries: Tensor, step: PagedMetadata) -> Tensor:
        return attend(self, queries, step)


def attend(op: EagerAttention, queries: Tensor, step: PagedMetadata) -> Tensor:
    spec = op.spec
    queries_per_kv_head = spec.heads // spec.kv_heads
    dim_block = max(_MIN_BLOCK, triton.next_power_of_2(spec.head_dim))
    # Blocks are sized for the 99 KB of shared memory that the smallest supported cards have.
    key_block = 64 if dim_block <= 128 else 32
    longest = max(step.lengths)
    fits_the_smallest_block = longest * queries_per_kv_head <= _MIN_BLOCK
    decoding = longest == 1 or fits_the_smallest_block
    query_block = _MIN_BLOCK if decoding else key_block
    tiles = step.tiles(queries_per_kv_head, query_block)
    splits = _count_splits(spec, step, len(tiles)) if decoding else 1

    out = queries.new_empty(queries.shape)
    if splits > 1:  # each split gives a partial result, and the logarithm of its softmax's sum to weigh that by
        log_sums = queries.new_empty(len(queries), spec.heads, splits, dtype=torch.float32)
        parts = log_sums.new_empty(*log_sums.shape, spec.head_dim)
    else:
        log_sums = None
        parts = out
    kernels.paged_attention[(len(tiles), spec.kv_heads, splits)](
        queries,
        op.keys,
        op.values,
        parts,
        log_sums,
        tiles,
        step.first_rows,
        step.key_counts,
        step.page_table,
        queries.stride(0),
        step.page_table.stride(0),
        spec.scale,
        KV_HEADS=spec.kv_heads,
        GROUP=queries_per_kv_head,
        DIM=spec.head_dim,
        PAGE=op.settings.page_size,
        WINDOW=spec.window,
        SOFTCAP=spec.softcap,
        SPLIT=splits > 1,
        BLOCK_Q=query_block,
        BLOCK_K=key_block,
        BLOCK_D=dim_block,
        num_stages=2,
    )
    if splits > 1:
        grid = (len(queries) * spec.heads,)
        kernels.merge_splits[grid](
            parts, log_sums, out, splits, DIM=spec.head_dim, BLOCK_S=_MAX_SPLITS, BLOCK_D=dim_block
        )
    return out


def _count_splits(spec: Attention, step: PagedMetadata, tiles: int) -> int:
    """Into how many parts a decode step cuts each context, since a few long ones would leave most of the GPU idle."""
    keys = min(step.max_keys, spec.window) if spec.window else step.max_keys
    to_fill_the_gpu = _PROGRAMS_TO_FILL_A_GPU // (tiles * spec.kv_heads)
    splits = min(_MAX_SPLITS, to_fill_the_gpu, keys // _KEYS_PER_SPLIT)
    return max(1, splits)
