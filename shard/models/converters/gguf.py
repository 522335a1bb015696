"""The converters of GGUF's matrices."""

from dataclasses import replace

import torch
from torch import Tensor

from shard.formats.gguf import BLOCK_TYPES, GgufBlocks, PairedFloats
from shard.models.converters.gguf_blocks import decode_blocks
from shard.models.converters.slab import Slab, covering
from shard_kernels.packed.packing import Quantised


def read_paired_floats(weight_format: PairedFloats, slab: Slab) -> Tensor:
    return _read_rows(slab, slab.columns, weight_format.paired_rows)


def read_gguf_blocks(weight_format: GgufBlocks, slab: Slab) -> Quantised:
    block_type = BLOCK_TYPES[weight_format.kind]
    blocks = covering(slab.columns, block_type.weights)
    stored_bytes = range(blocks.start * block_type.size, blocks.stop * block_type.size)
    decoded = decode_blocks(weight_format.kind, _read_rows(slab, stored_bytes, weight_format.paired_rows))
    if weight_format.has_scale and decoded.row_scales is not None:
        return replace(decoded, row_scales=decoded.row_scales * slab.crop("scale", range(1)).float())
    return decoded


def unpaired(heads: Tensor, paired_rows: int) -> Tensor:
    """Puts the first row of each pair into the first half of its head, and the second into the other."""
    if not paired_rows:
        return heads
    return torch.unflatten(heads, 0, (-1, paired_rows // 2, 2)).transpose(1, 2).flatten(0, 2)


def _read_rows(slab: Slab, columns: range, paired_rows: int) -> Tensor:
    if not paired_rows:
        return slab.crop("weight", slab.rows, columns)
    heads = covering(slab.rows, paired_rows)
    first = heads.start * paired_rows
    whole_heads = slab.crop("weight", range(first, heads.stop * paired_rows), columns)
    return unpaired(whole_heads, paired_rows)[slab.rows.start - first : slab.rows.stop - first]
