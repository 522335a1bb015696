"""Products with a packed matrix where there is no Triton: torch unpacks a slab at a time, in few passes over memory."""

from functools import cache
from math import gcd

import torch
from torch import Tensor

from shard_kernels.packed.scheme import PANEL, PLANES, Scheme
from shard_kernels.packed.weight import PackedWeight, byte_mask

_SLAB_ELEMENTS = 1 << 24  # that are unpacked at a time


class TorchMatrix:
    """A slab is unpacked as [column, output], so that both reading and writing run along a panel's outputs."""

    def __init__(self, weight: PackedWeight) -> None:
        self._weight = weight
        scheme = weight.scheme
        self._stretch = gcd(scheme.group, scheme.block, weight.width)  # so many columns share all but their codes
        # Uploaded now, since a CUDA graph cannot capture that.
        self._fp8_values, self._pairs, self._shifts = _tables(scheme, weight.codes.device)

    def multiply(self, x: Tensor) -> Tensor:
        weight = self._weight
        x = weight.arrange(x)
        slab_panels = max(1, _SLAB_ELEMENTS // (weight.width * PANEL))
        out = x.new_empty(len(x), len(weight.codes) * PANEL)
        for first in range(0, len(weight.codes), slab_panels):
            columns = out[:, first * PANEL : (first + slab_panels) * PANEL]
            torch.mm(x, self.unpack(slice(first, first + slab_panels), x.dtype), out=columns)
        return out[:, : weight.outputs].contiguous()

    def unpack(self, panels: slice, dtype: torch.dtype) -> Tensor:
        """One pass scales and transposes the levels. It computes in float32, so no factor overflows by itself."""
        levels, centre = self._levels(self._weight.codes[panels])
        factors, offsets = self._factors_and_offsets(panels, centre)
        levels = torch.unflatten(levels, 0, (len(factors), -1))
        slab = torch.empty(levels.shape, dtype=dtype, device=levels.device)
        if offsets is None:
            torch.mul(levels, factors, out=slab)
        else:
            torch.addcmul(offsets, levels, factors, out=slab)
        return slab.view(self._weight.width, -1)

    def _levels(self, codes: Tensor) -> tuple[Tensor, int]:
        """A view [word, quad of the word, input of the quad, panel, output], and what must be taken off its values."""
        scheme = self._weight.scheme
        if scheme.table:
            pairs = _look_up(self._pairs, codes.flatten(1, 2).view(torch.uint8))
            return torch.unflatten(pairs.view(torch.int8), 2, (PANEL, 4, 2)).permute(1, 4, 3, 0, 2), 0
        levels = self._quads(codes).flatten(1, 2).view(torch.uint8)
        if scheme.is_fp8:
            levels = _look_up(self._fp8_values, levels)
        centre = 0 if scheme.is_fp8 else scheme.centre
        return torch.unflatten(levels, 2, (PANEL, 4, 1)).permute(1, 4, 3, 0, 2), centre

    def _quads(self, codes: Tensor) -> Tensor:
        """int32 [panel, run, quad, PANEL], with a code in each byte."""
        low_bits, *high_bits = PLANES[self._weight.scheme.bits]
        if low_bits == 8:
            return codes

        def plane(words: Tensor, width: int) -> Tensor:
            shifted = words[:, :, :, None] >> self._shifts[::width, None]
            return shifted.bitwise_and_(byte_mask(width)).flatten(2, 3)

        quads = plane(codes[:, :, :low_bits], low_bits)
        for width in high_bits:
            quads.add_(plane(codes[:, :, low_bits:], width), alpha=1 << low_bits)
        return quads

    def _factors_and_offsets(self, panels: slice, centre: int) -> tuple[Tensor, Tensor | None]:
        """A weight is level * factor + offset. Both are float32 [stretch, 1, 1, 1, panel, output]."""
        weight = self._weight
        scheme = weight.scheme

        def spread(tensor: Tensor, size: int) -> Tensor:
            entries = tensor[panels]
            if entries.dtype == torch.float8_e4m3fn:
                entries = _look_up(self._fp8_values, entries.view(torch.uint8))
            if size > self._stretch:
                entries = entries.repeat_interleave(size // self._stretch, dim=1)[:, : weight.width // self._stretch]
            return entries.transpose(0, 1)[:, None, None, None]

        def product(scales: Tensor, multipliers: Tensor | None) -> Tensor:
            floats = spread(scales, scheme.group).float()
            if multipliers is not None:
                floats = floats * spread(multipliers, scheme.block)
            return floats if weight.row_scales is None else floats * spread(weight.row_scales, 0)

        factors = product(weight.scales, weight.multipliers)
        offsets = factors * -centre if centre else None
        if weight.zeros is not None:
            offsets = factors * (-centre - spread(weight.zeros, scheme.group).float())
        if weight.minimums is not None:
            minimums = product(weight.minimums, weight.minimum_multipliers)
            offsets = -minimums if offsets is None else offsets - minimums
        return factors, offsets


def _look_up(table: Tensor, keys: Tensor) -> Tensor:
    return table.index_select(0, keys.int().flatten()).view(keys.shape)


@cache
def _tables(scheme: Scheme, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """For each byte, its value as FP8, and the levels of its two codes of 4 bits as one int16. Then each shift."""
    every_byte = torch.arange(256)
    fp8_values = every_byte.to(torch.uint8).view(torch.float8_e4m3fn).half()
    levels = torch.tensor(scheme.table or [0] * 16, dtype=torch.int8)
    pairs = torch.stack([levels[every_byte % 16], levels[every_byte // 16]], dim=1).view(torch.int16).flatten()
    return fp8_values.to(device), pairs.to(device), torch.arange(8, dtype=torch.int32).to(device)
