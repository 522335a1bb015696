"""A quantised matrix as the kernels read it, and its decoding in plain PyTorch, which defines the layout.

Every tensor's first dimension counts *panels* of 32 outputs, and its last one the outputs of a panel. So one vector
load gives the same inputs of neighbouring outputs, and no product has to sum across the lanes of a vector.

The codes of a *run* of 32 inputs take `bits` words of 32 bits: those of the low plane, and then any of the high one.
A run is eight *quads* of four consecutive inputs, and byte i of a word belongs to input i of a quad. In a plane of
width w, a word holds 8 / w quads, the first in the lowest bits of each byte. A shift and a mask thus give the four
bytes that a dot-product instruction takes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from shard_kernels.packed.scheme import PANEL, PLANES, RUN, Scheme


@dataclass(frozen=True)
class PackedWeight:
    scheme: Scheme  # which explains the tensors
    outputs: int  # the rest of the last panel is padding
    inputs: int  # the width of what it is multiplied with
    codes: Tensor  # int32 [panel, run, bits, PANEL]
    scales: Tensor  # [panel, group, PANEL], like zeros and minimums
    zeros: Tensor | None = None  # int8
    minimums: Tensor | None = None
    multipliers: Tensor | None = None  # int8 [panel, block, PANEL], like minimum_multipliers
    minimum_multipliers: Tensor | None = None
    row_scales: Tensor | None = None  # float32 [panel, 1, PANEL]
    # int32 [width]: which input each column takes, where `inputs` stands for a zero. By default they come in order.
    order: Tensor | None = None

    @property
    def width(self) -> int:
        """The number of packed columns. Those without an input are multiplied with zero."""
        return self.codes.shape[1] * RUN

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def to(self, device: torch.device) -> Self:
        return self.with_tensors({name: tensor.to(device) for name, tensor in self.tensors.items()})

    def with_tensors(self, tensors: dict[str, Tensor]) -> Self:
        return replace(self, **tensors)  # type: ignore[arg-type]

    def arrange(self, x: Tensor) -> Tensor:
        """From [..., inputs] to [..., width]."""
        if self.order is not None:
            return functional.pad(x, (0, 1)).index_select(-1, self.order)
        return x if self.inputs == self.width else functional.pad(x, (0, self.width - self.inputs))

    def decode_panels(self, panels: slice) -> Tensor:
        """float32 [the outputs of these panels, width]"""
        return self._decode(lambda tensor: tensor[panels].movedim(-1, 1).flatten(0, 1))

    def decode_rows(self, rows: Tensor) -> Tensor:
        """float32 [row, inputs], for a matrix whose inputs are in order, such as an embedding."""
        panels = rows // PANEL
        lanes = rows % PANEL
        return self._decode(lambda tensor: tensor.movedim(-1, 1)[panels, lanes])[:, : self.inputs]

    def _decode(self, rows_of: Callable[[Tensor], Tensor]) -> Tensor:
        def spread(tensor: Tensor, size: int) -> Tensor:
            if tensor.dtype == torch.float8_e4m3fn:
                values = _level_table(Scheme(8, 0, "float32", is_fp8=True), tensor.device)
                floats = values[rows_of(tensor.view(torch.uint8)).int()]
            else:
                floats = rows_of(tensor).float()
            return floats.repeat_interleave(size, dim=1)[:, : self.width] if size else floats

        scheme = self.scheme
        weights = _level_table(scheme, self.codes.device)[_unpack_codes(rows_of(self.codes), scheme.bits).int()]
        if self.zeros is not None:
            weights -= spread(self.zeros, scheme.group)
        if self.multipliers is not None:
            weights *= spread(self.multipliers, scheme.block)
        weights *= spread(self.scales, scheme.group)
        if self.minimums is not None:
            minimums = spread(self.minimums, scheme.group)
            if self.minimum_multipliers is not None:
                minimums = minimums * spread(self.minimum_multipliers, scheme.block)
            weights -= minimums
        if self.row_scales is not None:
            weights *= spread(self.row_scales, 0)
        return weights


def stack(weights: Sequence[PackedWeight]) -> PackedWeight | None:
    """One matrix with the outputs of all, or None if they differ too much for that."""
    first = weights[0]
    if len(weights) == 1:
        return first
    if any(each.outputs % PANEL for each in weights[:-1]) or not all(_are_alike(first, each) for each in weights):
        return None
    names = first.tensors.keys() - {"order"}
    stacked = first.with_tensors({name: torch.cat([each.tensors[name] for each in weights]) for name in names})
    return replace(stacked, outputs=sum(each.outputs for each in weights))


def _are_alike(one: PackedWeight, other: PackedWeight) -> bool:
    if one.order is None or other.order is None:
        return one.scheme == other.scheme and one.order is other.order
    return one.scheme == other.scheme and torch.equal(one.order, other.order)


@cache
def _level_table(scheme: Scheme, device: torch.device) -> Tensor:
    """The level of each code. A table also serves the cards on which torch cannot convert FP8."""
    codes = torch.arange(1 << scheme.bits)
    if scheme.is_fp8:
        levels = codes.to(torch.uint8).view(torch.float8_e4m3fn)
    else:
        levels = torch.tensor(scheme.table) if scheme.table else codes - scheme.centre
    return levels.float().to(device)


def byte_mask(width: int) -> int:
    """The lowest `width` bits of each byte of an int32."""
    return -1 if width == 8 else 0x01010101 * ((1 << width) - 1)


def _unpack_codes(words: Tensor, bits: int) -> Tensor:
    """From int32 [row, run, bits] to uint8 [row, width]."""
    quads = words.new_zeros(*words.shape[:2], RUN // 4)
    lowest_bit = 0  # of the plane, and so also its first word
    for width in PLANES[bits]:
        shifts = torch.arange(0, 8, width, dtype=torch.int32, device=words.device)
        plane = words[..., lowest_bit : lowest_bit + width, None] >> shifts
        quads |= (plane.flatten(2) & byte_mask(width)) << lowest_bit
        lowest_bit += width
    return quads.view(torch.uint8).flatten(1)
