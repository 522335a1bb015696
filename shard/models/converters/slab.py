"""What a converter is asked for."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from shard.checkpoint.errors import CheckpointError
from shard.formats.slices import MatrixSlice

_FP8_NAN = 0x7F  # with either sign


@dataclass(frozen=True)
class Slab:
    """Consecutive outputs and inputs of a stored module."""

    matrix: MatrixSlice
    tensors: Mapping[str, Tensor]  # whole and in their files, by the names that the format's `stored_tensors` gave them
    rows: range  # any of the module's outputs
    columns: range  # for a packed format, its `decoded_columns`
    device: torch.device  # on which to decode

    def crop(self, name: str, *ranges: range) -> Tensor:
        """A part of a tensor, on the device. There is a range for each of its first dimensions."""
        return self.tensors[name][tuple(slice(each.start, each.stop) for each in ranges)].to(self.device)

    def require_numbers(self, stored: Tensor) -> None:
        """The kernels would take FP8's NaN for a large number, and so hide the damage."""
        if stored.dtype == torch.float8_e4m3fn and (stored.view(torch.uint8) & _FP8_NAN).max() == _FP8_NAN:
            raise CheckpointError(
                f"the weights of {self.matrix.module} include NaN; download them again or quantise the model anew"
            )


def covering(items: range, unit: int) -> range:
    """The words, groups or blocks that hold these items, if each holds `unit` of them. A unit of 0 holds all."""
    return range(items.start // unit, -(-items.stop // unit)) if unit else range(1)
