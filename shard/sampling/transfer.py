"""Brings all the results of a step from the device to the host in one copy."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

HostValues = Mapping[Tensor, list[float]]
"""The elements of each transferred tensor, row by row."""


class HostTransfer:
    """Packs tensors into one on the device. It is float64, which holds every token id and every float32 exactly."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._packed = torch.cat([tensor.double().flatten() for tensor in tensors])

    def wait(self) -> HostValues:
        """Makes the copy, for which the host has to wait until the device has computed the tensors."""
        numbers = self._packed.tolist()
        values = {}
        start = 0
        for tensor in self._tensors:
            end = start + tensor.numel()
            values[tensor] = numbers[start:end]
            start = end
        return values
