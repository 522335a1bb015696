"""Where RoPE places the tokens of a prompt with images that it turns by their rows and columns.

Such an image takes only as many rotary positions as its longer side, so all that follows it is behind its position.
"""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy

from shard_kernels.page_table import Integers
from shard_proto.v1.engine_pb2 import Crop


class _Grid(NamedTuple):
    start: int
    end: int
    columns: int
    base: int  # the rotary position of its first row and its first column
    lag: int  # by how much the rotary positions of the text after it are behind the positions


class ImageGrids:
    """Of one sequence."""

    def __init__(self, crops: Sequence[Crop]) -> None:
        self._grids: list[_Grid] = []
        lag = 0
        for crop in crops:
            if crop.columns:
                rows = -(-crop.length // crop.columns)
                base = crop.position - lag
                lag += crop.length - max(rows, min(crop.length, crop.columns))
                self._grids.append(_Grid(crop.position, crop.position + crop.length, crop.columns, base, lag))
        self._ends = [grid.end for grid in self._grids]

    def __bool__(self) -> bool:
        return bool(self._grids)

    def place(self, start: int, rotary: Integers) -> None:
        """`rotary` is [3, token] for tokens from `start` on. It comes with their positions on every axis."""
        grids = self._grids
        if start >= grids[-1].end:
            rotary -= grids[-1].lag
            return
        end = start + rotary.shape[1]
        passed = bisect_right(self._ends, start)
        if passed:
            rotary -= grids[passed - 1].lag
        for grid in grids[passed:]:
            if grid.start >= end:
                return
            inside = numpy.arange(max(start, grid.start), min(end, grid.end))
            rows, columns = numpy.divmod(inside - grid.start, grid.columns)
            rotary[:, inside - start] = grid.base + numpy.stack([numpy.zeros_like(rows), rows, columns])
            rotary[:, grid.end - start :] = numpy.arange(grid.end, end) - grid.lag
