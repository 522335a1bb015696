"""Rounds a float matrix to one of the schemes that `model.quantize` offers."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from shard_kernels.packed.packing import Quantised, pack
from shard_kernels.packed.scheme import Scheme
from shard_kernels.packed.weight import PackedWeight

_LARGEST_LEVEL = 127
_TINY = 1e-20  # in place of a divisor of zero
# For each group, the weight of largest magnitude is tried at these levels, and the best fit is kept.
_TRIED_LEVELS = (-64, -59, -69, 57)


def round_matrix(floats: Tensor, scheme: Scheme, device: torch.device) -> PackedWeight:
    """`scheme` is INT8, INT6 or INT4. The work is done on that device, a few rows at a time."""
    outputs, inputs = floats.shape

    def read(rows: range) -> Quantised:
        slab = floats[rows.start : rows.stop].to(device).float()
        group = scheme.group or inputs
        groups = torch.unflatten(functional.pad(slab, (0, -inputs % group)), 1, (-1, group))
        codes, scales = _fit_to_table(groups, scheme) if scheme.table else _round_evenly(groups, scheme)
        return Quantised(scheme, codes.flatten(1), scales.flatten(1))

    return pack(read, outputs, range(inputs))


def _round_evenly(groups: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    highest = scheme.centre - 1
    largest = groups.abs().amax(dim=2, keepdim=True).clamp_(min=_TINY)
    scales = (largest / highest).to(getattr(torch, scheme.scale_type))
    levels = (groups / scales.float()).round_().clamp_(-highest, highest)
    return levels.add_(scheme.centre).to(torch.uint8), scales


def _fit_to_table(groups: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """Each trial gives levels, for which least squares gives the best scale and tells how much that explains."""
    nearest_code, nearest_level = _nearest(scheme.table, groups.device)
    highest = groups.amax(dim=2, keepdim=True)
    lowest = groups.amin(dim=2, keepdim=True)
    extreme = torch.where(highest > -lowest, highest, lowest)

    def look_up(table: Tensor, scales: Tensor) -> Tensor:
        inverses = torch.where(scales.abs() > _TINY, 1 / scales, 0)
        cells = (groups * inverses).nan_to_num_().add_(_LARGEST_LEVEL + 1).clamp_(0, len(table) - 1).int()
        return table.index_select(0, cells.flatten()).view_as(groups)

    best_scales = torch.zeros_like(extreme)
    most_explained = torch.zeros_like(extreme)
    for level in _TRIED_LEVELS:
        levels = look_up(nearest_level, extreme / level)
        products = (levels * groups).sum(dim=2, keepdim=True)
        scales = products / levels.square_().sum(dim=2, keepdim=True)
        explained = products * scales
        best_scales = torch.where(explained <= most_explained, best_scales, scales)  # so that a NaN is kept
        most_explained = torch.maximum(explained, most_explained)
    stored_scales = best_scales.to(getattr(torch, scheme.scale_type))
    return look_up(nearest_code, stored_scales.float()), stored_scales


@cache
def _nearest(table: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """For each cell between two whole numbers, from -128 on, the nearest level's code and that level."""
    middles = torch.arange(-_LARGEST_LEVEL - 1, _LARGEST_LEVEL + 1) + 0.5
    levels = torch.tensor(table, dtype=torch.float32)
    codes = (middles[:, None] - levels).abs().argmin(dim=1)
    return codes.to(device, torch.uint8), levels[codes].to(device)
