"""Attention through our paged Triton kernel."""

import torch
import triton
from torch import Tensor

from shard_kernels.eager import EagerAttention
from shard_kernels.interface import Attention, AttentionOp
from shard_kernels.paged import PagedBackend, PagedMetadata
from shard_kernels.triton import attention_kernels
from shard_kernels.triton.work_list import SMALL_TILE, WorkList

_MIN_BLOCK = 16  # the least that the tensor cores take, in any dimension
_WIDEST_NARROW_HEAD = 128
_WIDEST_USUAL_HEAD = 256
_MERGE_BLOCK = 16  # pieces; few registers let the many programs that have nothing to merge pass quickly
_MERGE_PROGRAMS = 4  # for each tile and KV head, among which its queries are shared


class TritonBackend(PagedBackend):
    def attention(self, spec: Attention) -> AttentionOp:
        return _TritonAttention(self, spec)


class _TritonAttention(EagerAttention):
    def attend(self, queries: Tensor, step: PagedMetadata) -> Tensor:
        return attend(self, queries, step)


def attend(op: EagerAttention, queries: Tensor, step: PagedMetadata) -> Tensor:
    spec = op.spec
    # Blocks are sized for the 99 KB of shared memory that the smallest supported cards have.
    large_tile = 128 if spec.head_dim <= _WIDEST_NARROW_HEAD else 32
    out = queries.new_empty(len(queries), spec.heads, spec.value_dim)
    group = spec.heads // spec.kv_heads
    for tile_size in (large_tile, SMALL_TILE):
        work = WorkList(spec.kv_heads, group, spec.window, tile_size, step.is_replayed, spec.sees_ahead)
        pieces = step.derive(work)
        if pieces is not None:
            _run_pieces(op, queries, out, step, work, pieces)
    return out


def _block_for(size: int) -> int:
    return int(triton.next_power_of_2(max(_MIN_BLOCK, size)))


def _keys_in_a_block(spec: Attention) -> int:
    if spec.head_dim <= _WIDEST_NARROW_HEAD:
        return 64
    return 32 if spec.head_dim <= _WIDEST_USUAL_HEAD or spec.latent_dim else 16


def _run_pieces(
    op: EagerAttention, queries: Tensor, out: Tensor, step: PagedMetadata, work: WorkList, pieces: Tensor
) -> None:
    spec = op.spec
    page_table = step.spans.table.device
    is_very_wide = spec.value_dim > _WIDEST_USUAL_HEAD
    shape = {
        "KV_HEADS": spec.kv_heads,
        "GROUP": work.group,
        "VALUE_DIM": spec.value_dim,
        "BLOCK_Q": work.tile_size,
        "BLOCK_D": _block_for(spec.value_dim),
    }
    log_sums = queries.new_empty(len(pieces), spec.kv_heads, work.tile_size, dtype=torch.float32)
    parts = log_sums.new_empty(*log_sums.shape, spec.value_dim)
    attention_kernels.paged_attention[(len(pieces), spec.kv_heads)](
        queries,
        op.keys,
        None if spec.latent_dim else op.values,
        spec.sinks,
        step.last_keys if spec.sees_ahead else None,
        out,
        parts,
        log_sums,
        pieces,
        page_table,
        queries.stride(0),
        page_table.stride(0),
        spec.scale,
        spec.window,
        DIM=spec.head_dim,
        PAGE=op.settings.page_size,
        SOFTCAP=spec.softcap,
        BLOCK_K=_keys_in_a_block(spec),
        BLOCK_F=_block_for(spec.head_dim - spec.value_dim),
        num_stages=2,
        num_warps=8 if work.tile_size > 64 or is_very_wide else 4,
        **shape,
    )
    attention_kernels.merge_pieces[(len(pieces), spec.kv_heads, _MERGE_PROGRAMS)](
        parts, log_sums, pieces, out, BLOCK_P=_MERGE_BLOCK, **shape
    )
