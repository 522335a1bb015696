"""The forms in which a matrix reaches the kernels. Every back end has a product for each form.

A loaded matrix is final: its fields are the tensors that the product reads. Every field has a row, or a number, for
each output, so matrices of one form can be stacked. Every form has `from_floats`, with which tests make a matrix.

The products are chosen in `EagerBackend._product`, in eager.py, and in `CpuBackend._matrix`, in cpu/backend.py.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

_SLAB_ELEMENTS = 1 << 19  # rounded at a time, which bounds the memory and stays in the CPU's cache
_INT8_MAX = 127


@dataclass(frozen=True)
class FloatWeight:
    values: Tensor  # [outputs, inputs]

    @classmethod
    def from_floats(cls, values: Tensor) -> Self:
        return cls(values)


@dataclass(frozen=True)
class Int8Weight:
    """Weight-only int8: a weight is its whole number times the scale of its row."""

    values: Tensor  # int8 [outputs, inputs]
    scales: Tensor  # float32 [outputs]

    @classmethod
    def from_floats(cls, floats: Tensor) -> Self:
        values = torch.empty(floats.shape, dtype=torch.int8, device=floats.device)
        scales = torch.empty(len(floats), dtype=torch.float32, device=floats.device)
        slab_rows = max(1, _SLAB_ELEMENTS // floats.shape[1])
        for start in range(0, len(floats), slab_rows):
            rows = slice(start, start + slab_rows)
            slab = floats[rows].to(torch.float32, copy=True)
            largest = slab.abs().amax(dim=1, keepdim=True)
            scale = largest.clamp_(min=1e-20).div_(_INT8_MAX)  # a row of zeros must not be divided by zero
            values[rows] = slab.div_(scale).round_()
            scales[rows] = scale[:, 0]
        return cls(values, scales)


Weight = FloatWeight | Int8Weight

FORMS: dict[str, type[Weight]] = {"float": FloatWeight, "int8": Int8Weight}
"""By the name that a weight format gives as its `form`."""
