"""Random matrices of any scheme, for the self-test and the tests."""

import torch
from torch import Tensor

from shard_kernels.packed.packing import Quantised, pack
from shard_kernels.packed.scheme import Scheme
from shard_kernels.packed.weight import PackedWeight

_FP8_MAGNITUDES = 0x7F  # the codes below this are finite; the next bit is the sign
_LARGEST_FP8 = 448
_LARGEST_MULTIPLIER = 64


def random_quantised(scheme: Scheme, outputs: int, inputs: int, generator: torch.Generator) -> Quantised:
    """Its weights are of the order of 1, or of 100 if the scales are FP8 and so cannot be small."""

    def integers(low: int, high: int, columns: int) -> Tensor:
        return torch.randint(low, high, (outputs, columns), generator=generator)

    def floats(largest: float) -> Tensor:
        least_scale = 1.0 if scheme.scale_type == "float8_e4m3fn" else 0.0
        return (integers(16, 64, groups) / 64 * max(largest, least_scale)).to(getattr(torch, scheme.scale_type))

    groups = -(-inputs // scheme.group) if scheme.group else 1
    blocks = -(-inputs // scheme.block) if scheme.block else 0
    codes = integers(0, 1 << scheme.bits, inputs)
    largest_level = max(map(abs, scheme.table), default=scheme.centre)
    if scheme.is_fp8:
        codes = integers(0, _FP8_MAGNITUDES, inputs) | (codes & ~_FP8_MAGNITUDES)
        largest_level = _LARGEST_FP8
    largest_multiplier = _LARGEST_MULTIPLIER if blocks else 1
    return Quantised(
        scheme,
        codes.to(torch.uint8),
        scales=floats(1 / (largest_level * largest_multiplier)),
        zeros=integers(-scheme.centre // 2, scheme.centre // 2, groups) if scheme.has_zeros else None,
        minimums=floats(1 / largest_multiplier) if scheme.has_minimums else None,
        multipliers=integers(-largest_multiplier, largest_multiplier, blocks) if blocks else None,
        minimum_multipliers=integers(0, largest_multiplier, blocks) if blocks and scheme.has_minimums else None,
        row_scales=integers(16, 64, 1) / 64 if scheme.has_row_scales else None,
    )


def pack_whole(matrix: Quantised, columns: range | None = None) -> PackedWeight:
    outputs, inputs = matrix.codes.shape

    def read(rows: range) -> Quantised:
        tensors = {
            name: value[rows.start : rows.stop]
            for name, value in vars(matrix).items()
            if isinstance(value, Tensor) and name != "groups"
        }
        return Quantised(matrix.scheme, groups=matrix.groups, **tensors)

    return pack(read, outputs, columns or range(inputs))
