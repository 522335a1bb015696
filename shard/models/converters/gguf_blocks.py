"""Takes the blocks of GGUF's quantised types apart, into codes and scales. Nothing is rounded."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from shard.formats.gguf import BLOCK_TYPES
from shard_kernels.packed.packing import Quantised


class _Fields(NamedTuple):
    """Those of `Quantised`, each with one row for each block."""

    codes: Tensor
    scales: Tensor
    multipliers: Tensor | None = None
    minimums: Tensor | None = None
    minimum_multipliers: Tensor | None = None


def decode_blocks(kind: str, rows: Tensor) -> Quantised:
    """`rows` is uint8 [output, the bytes of its blocks]."""
    block_type = BLOCK_TYPES[kind]
    fields = _DECODERS[kind](rows.reshape(-1, block_type.size))
    tensors = {name: each.reshape(len(rows), -1) for name, each in fields._asdict().items() if each is not None}
    if block_type.scheme.has_zeros:
        tensors["zeros"] = torch.full_like(tensors["scales"], -block_type.scheme.centre, dtype=torch.int8)
    if block_type.scheme.has_row_scales:
        tensors["row_scales"] = torch.full((len(rows), 1), 0.5, device=rows.device)  # FP4's levels are doubled
    return Quantised(block_type.scheme, **tensors)


def _unpack(packed: Tensor, bits: int, stretch: int) -> Tensor:
    """Fields of so many bits. Each stretch of bytes gives the lowest field of all its bytes, and then the next."""
    stretches = torch.unflatten(packed, 1, (-1, stretch))
    fields = torch.stack([stretches >> shift for shift in range(0, 8, bits)], dim=2)
    return fields.flatten(1).bitwise_and_((1 << bits) - 1)


def _half(pair: Tensor) -> Tensor:
    return pair.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _q8_0(blocks: Tensor) -> _Fields:
    scale, signed = blocks.split_with_sizes([2, 32], dim=1)
    return _Fields(signed ^ 0x80, _half(scale))


def _q4_0(blocks: Tensor) -> _Fields:
    scale, codes = blocks.split_with_sizes([2, 16], dim=1)
    return _Fields(_unpack(codes, 4, 16), _half(scale))


def _q4_1(blocks: Tensor) -> _Fields:
    scale, offset, codes = blocks.split_with_sizes([2, 2, 16], dim=1)
    return _Fields(_unpack(codes, 4, 16), _half(scale), minimums=-_half(offset))


def _q5_0(blocks: Tensor) -> _Fields:
    scale, high, low = blocks.split_with_sizes([2, 4, 16], dim=1)
    return _Fields(_unpack(low, 4, 16) | _unpack(high, 1, 1) << 4, _half(scale))


def _q5_1(blocks: Tensor) -> _Fields:
    scale, offset, high, low = blocks.split_with_sizes([2, 2, 4, 16], dim=1)
    return _Fields(_unpack(low, 4, 16) | _unpack(high, 1, 1) << 4, _half(scale), minimums=-_half(offset))


def _q2_k(blocks: Tensor) -> _Fields:
    multipliers, codes, scale, minimum = blocks.split_with_sizes([16, 64, 2, 2], dim=1)
    return _Fields(_unpack(codes, 2, 32), _half(scale), multipliers & 15, _half(minimum), multipliers >> 4)


def _q3_k(blocks: Tensor) -> _Fields:
    high, low, low_multipliers, high_multipliers, scale = blocks.split_with_sizes([32, 64, 8, 4, 2], dim=1)
    multipliers = _unpack(low_multipliers, 4, 8) | _unpack(high_multipliers, 2, 4) << 4
    return _Fields(_unpack(low, 2, 32) | _unpack(high, 1, 32) << 2, _half(scale), multipliers.view(torch.int8) - 32)


def _with_six_bit_multipliers(codes: Tensor, start: Tensor) -> _Fields:
    """Of each eight, four have a byte, whose top two bits go with the half-bytes of the other four."""
    scale, minimum, of_scale, of_minimum, halves = start.split_with_sizes([2, 2, 4, 4, 4], dim=1)
    multipliers = torch.cat([of_scale & 63, (of_scale >> 6) << 4 | halves & 15], dim=1)
    minimum_multipliers = torch.cat([of_minimum & 63, (of_minimum >> 6) << 4 | halves >> 4], dim=1)
    return _Fields(codes, _half(scale), multipliers, _half(minimum), minimum_multipliers)


def _q4_k(blocks: Tensor) -> _Fields:
    start, codes = blocks.split_with_sizes([16, 128], dim=1)
    return _with_six_bit_multipliers(_unpack(codes, 4, 32), start)


def _q5_k(blocks: Tensor) -> _Fields:
    start, high, low = blocks.split_with_sizes([16, 32, 128], dim=1)
    return _with_six_bit_multipliers(_unpack(low, 4, 32) | _unpack(high, 1, 32) << 4, start)


def _q6_k(blocks: Tensor) -> _Fields:
    low, high, multipliers, scale = blocks.split_with_sizes([128, 64, 16, 2], dim=1)
    return _Fields(_unpack(low, 4, 64) | _unpack(high, 2, 32) << 4, _half(scale), multipliers.view(torch.int8))


def _iq4_xs(blocks: Tensor) -> _Fields:
    scale, high_multipliers, low_multipliers, codes = blocks.split_with_sizes([2, 2, 4, 128], dim=1)
    multipliers = _unpack(low_multipliers, 4, 1) | _unpack(high_multipliers, 2, 1) << 4
    return _Fields(_unpack(codes, 4, 16), _half(scale), multipliers.view(torch.int8) - 32)


def _mxfp4(blocks: Tensor) -> _Fields:
    """The scale is 2 ** (exponent - 127), and is halved because the levels are doubled."""
    exponent, codes = blocks.split_with_sizes([1, 16], dim=1)
    exponent = exponent.to(torch.int16)
    subnormal = (exponent + 1) << 5
    scale = torch.where(exponent < 2, subnormal, (exponent - 1) << 7).view(torch.bfloat16)
    return _Fields(_unpack(codes, 4, 16), scale)


def _nvfp4(blocks: Tensor) -> _Fields:
    """Its scales have no sign, and the bits of NaN stand for zero."""
    scales, codes = blocks.split_with_sizes([4, 32], dim=1)
    scales = scales & 0x7F
    return _Fields(_unpack(codes, 4, 8), scales.masked_fill(scales == 0x7F, 0).view(torch.float8_e4m3fn))


def _ternary(digits: Tensor, scale: Tensor) -> _Fields:
    """A weight is its digit minus 1, from -1 to 2. Levels of 2 bits go from -2 to 1, so both signs are turned."""
    return _Fields(3 - digits, -_half(scale))


def _tq2_0(blocks: Tensor) -> _Fields:
    digits, scale = blocks.split_with_sizes([64, 2], dim=1)
    return _ternary(_unpack(digits, 2, 32), scale)


def _tq1_0(blocks: Tensor) -> _Fields:
    """A byte is a fraction of 256, whose first digits in base 3 are the weights'."""
    *stretches, scale = blocks.split_with_sizes([32, 16, 4, 2], dim=1)
    places = zip(stretches, (5, 5, 4), strict=True)
    fractions = torch.cat([stretch * 3**place for stretch, count in places for place in range(count)], dim=1)
    return _ternary((fractions.to(torch.int16) * 3 >> 8).to(torch.uint8), scale)


_DECODERS: dict[str, Callable[[Tensor], _Fields]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": _q4_0,  # with other levels
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
    "TQ1_0": _tq1_0,
    "TQ2_0": _tq2_0,
}
