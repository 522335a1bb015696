"""Products with a packed matrix, and look-ups in one, as launches of Triton kernels."""

from functools import cache
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from shard_kernels.packed.scheme import PANEL, PLANES, Scheme, round_up
from shard_kernels.packed.weight import PackedWeight
from shard_kernels.triton import packed_kernels


class _Tile(NamedTuple):
    most_rows: int  # of the products that use it
    rows: int
    outputs: int
    inputs: int


# With more rows than the last takes, cuBLAS on an unpacked copy is faster than unpacking again for each tile.
# A tile has more outputs than rows, since warps that share out its rows each unpack the same weights.
_TILES = (_Tile(16, 16, 64, 128), _Tile(32, 32, 128, 64), _Tile(256, 64, 128, 64))
_PROGRAMS_WANTED = 512  # four for each multiprocessor of a large card, to hide the latency of memory
_INPUTS_PER_PARTIAL_SUM = 16  # about, for each row of a tile, or the partial sums outweigh 4-bit weights
_SLAB_ELEMENTS = 1 << 25  # that are unpacked at a time
_SUM_BLOCK = 512
_UNPACK_OUTPUTS = 32
_LOOKUP_OUTPUTS = 4
_UNPACK_COLUMNS = 128
_LONGEST_STRETCH = 128  # no block has more columns
_TABLE_CENTRE = 128


class KernelScheme(NamedTuple):
    """A scheme as the kernels read it at compile time."""

    bits: int
    low_bits: int  # those in the low plane
    group: int
    block: int
    stretch: int  # a power of two: so many columns are always in one group and one block
    has_fp8_scales: bool
    is_fp8: bool
    has_table: bool
    table: tuple[int, ...]  # each level plus the centre, which makes it a byte
    centre: int


@cache
def kernel_scheme(scheme: Scheme) -> KernelScheme:
    centre = _TABLE_CENTRE if scheme.table else scheme.centre
    return KernelScheme(
        bits=scheme.bits,
        low_bits=PLANES[scheme.bits][0],
        group=scheme.group,
        block=scheme.block,
        stretch=gcd(scheme.group, scheme.block, _LONGEST_STRETCH),
        has_fp8_scales=scheme.scale_type == "float8_e4m3fn",
        is_fp8=scheme.is_fp8,
        has_table=bool(scheme.table),
        table=tuple(level + centre for level in scheme.table),
        centre=centre,
    )


def kernel_tensors(weight: PackedWeight) -> tuple[Tensor | None, ...]:
    return (
        weight.codes,
        _without_fp8(weight.scales),
        weight.zeros,
        _without_fp8(weight.minimums),
        weight.multipliers,
        weight.minimum_multipliers,
        weight.row_scales,
    )


class TritonMatrix:
    """All that a launch needs is worked out here, so a call neither waits for the device nor uploads anything."""

    def __init__(self, weight: PackedWeight) -> None:
        self._weight = weight
        self._scheme = kernel_scheme(weight.scheme)
        self._runs = weight.codes.shape[1]
        self._columns = weight.inputs if weight.order is None else weight.width
        self._tensors = kernel_tensors(weight)

    @property
    def rows_of_each_path(self) -> list[int]:
        """Products with so many rows launch every kernel that any product with this matrix would."""
        return [1, *(tile.most_rows + 1 for tile in _TILES)]

    def multiply(self, x: Tensor) -> Tensor:
        x = x.contiguous() if self._weight.order is None else self._weight.arrange(x)
        out = x.new_empty(len(x), self._weight.outputs)
        if tile := next((tile for tile in _TILES if len(x) <= tile.most_rows), None):
            self._multiply_packed(x, out, tile)
        else:
            self._multiply_unpacked(x, out)
        return out

    def look_up(self, indices: Tensor, dtype: torch.dtype) -> Tensor:
        """For a matrix whose inputs are in order."""
        out = torch.empty(len(indices), self._columns, dtype=dtype, device=indices.device)
        self._unpack(out, indices.contiguous(), 0, _LOOKUP_OUTPUTS)
        return out

    def _multiply_packed(self, x: Tensor, out: Tensor, tile: _Tile) -> None:
        """A matrix with too few outputs to fill the card is also split by its inputs."""
        rows, outputs = out.shape
        output_blocks = cdiv(outputs, tile.outputs)
        splits_wanted = max(1, _PROGRAMS_WANTED // output_blocks)
        splits_worthwhile = cdiv(self._columns, tile.rows * _INPUTS_PER_PARTIAL_SUM)
        most_splits = min(splits_wanted, splits_worthwhile)
        inputs_per_split = round_up(cdiv(self._columns, most_splits), tile.inputs)
        splits = cdiv(self._columns, inputs_per_split)
        parts = out if splits == 1 else x.new_empty(splits, rows, outputs, dtype=torch.float32)
        packed_kernels.packed_product[(cdiv(rows, tile.rows), output_blocks, splits)](
            x,
            parts,
            rows,
            self._columns,
            outputs,
            self._runs,
            inputs_per_split,
            self._tensors,
            SCHEME=self._scheme,
            BLOCK_M=tile.rows,
            BLOCK_N=tile.outputs,
            BLOCK_K=tile.inputs,
        )
        if splits > 1:
            grid = (cdiv(out.numel(), _SUM_BLOCK),)
            packed_kernels.sum_splits[grid](parts, out, out.numel(), splits, BLOCK=_SUM_BLOCK)

    def _multiply_unpacked(self, x: Tensor, out: Tensor) -> None:
        outputs = self._weight.outputs
        slabs = cdiv(outputs * self._columns, _SLAB_ELEMENTS)
        slab_rows = round_up(cdiv(outputs, slabs), PANEL)
        buffer = x.new_empty(slab_rows, self._columns)
        for first in range(0, outputs, slab_rows):
            slab = buffer[: outputs - first]
            self._unpack(slab, None, first, _UNPACK_OUTPUTS)
            torch.mm(x, slab.T, out=out[:, first : first + slab_rows])

    def _unpack(self, out: Tensor, indices: Tensor | None, first: int, block_outputs: int) -> None:
        count, columns = out.shape
        packed_kernels.unpack_rows[(cdiv(count, block_outputs), cdiv(columns, _UNPACK_COLUMNS))](
            out,
            indices,
            first,
            count,
            columns,
            self._runs,
            self._tensors,
            SCHEME=self._scheme,
            BLOCK_N=block_outputs,
            BLOCK_K=_UNPACK_COLUMNS,
        )


def _without_fp8(tensor: Tensor | None) -> Tensor | None:
    """Triton refuses that type below capability 8.9."""
    return tensor.view(torch.uint8) if tensor is not None and tensor.dtype == torch.float8_e4m3fn else tensor
