"""Picks a slab's entries from the tensors that have one for each group, block, row or matrix."""

import torch
from torch import Tensor

from shard.formats.base import PackedFormat
from shard.formats.declared import count_groups
from shard.formats.scales import Scales
from shard.models.converters.slab import Slab, covering

_EXPONENT_BIAS = 127


def scale_columns(weight_format: PackedFormat, slab: Slab) -> range:
    """The groups that the slab needs. If they are scattered, any of them may have one of its inputs."""
    group = weight_format.scheme.group
    if weight_format.input_groups:
        return range(count_groups(slab.matrix.inputs, group))
    return covering(slab.columns, group)


def scattered_groups(weight_format: PackedFormat, slab: Slab) -> Tensor | None:
    """For `Quantised.groups`."""
    return slab.crop("groups", slab.columns) if weight_format.input_groups else None


def read_grid(scales: Scales, slab: Slab, name: str, groups: range) -> Tensor:
    """[output, group] of a tensor that is laid out like these scales."""
    stored = slab.tensors[name]
    if not scales.rows:
        entries = stored.flatten()
        own = entries[slab.matrix.fused.part if len(entries) > 1 else 0]
        return own.to(slab.device).expand(len(slab.rows), 1)
    blocks = covering(slab.rows, scales.rows)
    grid = stored.reshape(scales.grid(slab.matrix))[blocks.start : blocks.stop, groups.start : groups.stop]
    if scales.rows == 1:
        return grid.to(slab.device)
    first = slab.rows.start - blocks.start * scales.rows
    return grid.to(slab.device).repeat_interleave(scales.rows, dim=0)[first : first + len(slab.rows)]


def read_scales(scales: Scales, slab: Slab, groups: range) -> Tensor:
    """[output, group]"""
    stored = read_grid(scales, slab, "scales", groups)
    slab.require_numbers(stored)
    return torch.exp2(stored.float() - _EXPONENT_BIAS) if stored.dtype == torch.uint8 else stored
