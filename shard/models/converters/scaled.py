"""The converter of integers and FP8 numbers with a grid of scales."""

import torch
from torch import Tensor

from shard.formats.scaled import ScaledFormat
from shard.models.converters.bit_fields import unpack, words_holding
from shard.models.converters.scales import read_grid, read_scales, scale_columns, scattered_groups
from shard.models.converters.slab import Slab
from shard_kernels.packed.packing import Quantised


def convert_scaled(weight_format: ScaledFormat, slab: Slab) -> Quantised:
    groups = scale_columns(weight_format, slab)
    return Quantised(
        weight_format.scheme,
        _read_codes(weight_format, slab),
        read_scales(weight_format.scales, slab, groups),
        _read_zeros(weight_format, slab, groups),
        groups=scattered_groups(weight_format, slab),
    )


def _read_codes(weight_format: ScaledFormat, slab: Slab) -> Tensor:
    if weight_format.storage == "int32":
        words, inputs = words_holding(slab.columns, weight_format.bits)
        return unpack(slab.crop("codes", slab.rows, words), weight_format.bits)[:, inputs]
    stored = slab.crop("codes", slab.rows, slab.columns)
    slab.require_numbers(stored)
    codes = stored.view(torch.uint8)
    if weight_format.storage == "int8":
        return codes + weight_format.scheme.centre  # a negative number wraps around to its code
    return codes


def _read_zeros(weight_format: ScaledFormat, slab: Slab, groups: range) -> Tensor | None:
    if weight_format.zeros == "int32":
        words, outputs = words_holding(slab.rows, weight_format.bits)
        codes = unpack(slab.crop("zeros", words, groups).T, weight_format.bits)
        return codes[:, outputs].T.int() - weight_format.scheme.centre
    return read_grid(weight_format.scales, slab, "zeros", groups) if weight_format.zeros else None
