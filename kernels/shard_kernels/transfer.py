"""Copies between the host and a device. Each only joins the device's queue, and none makes the host wait."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    return _to_device(torch.tensor(values, dtype=dtype, device="cpu"), device)


def upload_array(array: NDArray[Any], device: torch.device) -> Tensor:
    """On the CPU, the result shares the array's memory."""
    return _to_device(torch.from_numpy(array), device)


def download(tensor: Tensor) -> Tensor:
    """The result may be read only once the device has finished all that was queued before it."""
    return tensor.to("cpu", non_blocking=True)


def _to_device(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return tensor
    if device.type == "cuda":  # a copy from pageable memory may wait for the device's queue
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
