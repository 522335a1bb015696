"""Weight-only int8: each row of a matrix becomes whole numbers and one scale."""

import torch
from torch import Tensor

_SLAB = 1 << 19


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """A slab at a time, which bounds the memory and keeps it in the CPU's cache."""
    whole = torch.empty(weight.shape, dtype=torch.int8, device=weight.device)
    scales = torch.empty(len(weight), dtype=torch.float32, device=weight.device)
    rows = max(1, _SLAB // weight.shape[1])
    for start in range(0, len(weight), rows):
        slab = weight[start : start + rows].to(torch.float32, copy=True)
        scale = slab.abs().amax(dim=1, keepdim=True).clamp_(min=1e-20).div_(127)
        whole[start : start + rows], scales[start : start + rows] = slab.div_(scale).round_(), scale[:, 0]
    return whole, scales
