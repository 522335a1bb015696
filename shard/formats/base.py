"""What preflight, the planner and the loader need to know about a weight format."""

from abc import ABC, abstractmethod
from array import array
from collections import Counter
from functools import lru_cache
from math import lcm
from typing import NamedTuple

from shard.checkpoint.stored import FLOAT_TYPES
from shard.formats.slices import MatrixSlice
from shard_kernels.packed.scheme import LEAST_GROUP, RUN, Scheme, round_up

_INDEX_BYTES = 4  # of an entry in the order of a matrix's inputs


class ExpectedTensor(NamedTuple):
    name: str  # in the checkpoint
    shape: tuple[int, ...]
    dtypes: tuple[str, ...] = FLOAT_TYPES  # it may have any of these


class WeightFormat(ABC):
    """A subclass is a frozen dataclass, and its `str` is what the operator reads."""

    # The size of a head, if its stored rows, and those of its bias, are in the pairs that RoPE rotates. Otherwise 0.
    paired_rows: int = 0

    @abstractmethod
    def stored_tensors(self, matrix: MatrixSlice) -> dict[str, ExpectedTensor]:
        """The whole tensors that make this matrix's module, by the names under which its converter gets them."""

    @abstractmethod
    def loaded_bytes(self, matrix: MatrixSlice, float_size: int) -> int:
        """The memory of this matrix once it is loaded, on a device that keeps a float weight in `float_size` bytes."""


class _Packing(NamedTuple):
    scheme: Scheme
    gathered_width: int  # with padding, or 0 if the inputs are packed in their own order


class PackedFormat(WeightFormat):
    """It reaches the kernels as a `PackedWeight`. Ranks may cut it anywhere, but best between groups."""

    @property
    @abstractmethod
    def scheme(self) -> Scheme:
        """Of what its converter gives."""

    @property
    def input_unit(self) -> int:
        """Its converter is asked for inputs from and to multiples of this, or to the last."""
        return lcm(RUN, self.scheme.group or 1)

    @property
    def input_groups(self) -> bytes:
        """The group of each input as an int32, or nothing if groups are consecutive."""
        return b""

    def decoded_columns(self, matrix: MatrixSlice) -> range:
        """The fewest inputs that its converter can give, and that include this rank's."""
        start = matrix.columns.start - matrix.columns.start % self.input_unit
        return range(start, min(matrix.inputs, round_up(matrix.columns.stop, self.input_unit)))

    def packed_scheme(self, matrix: MatrixSlice) -> Scheme:
        """That of this rank's part, which has smaller groups if it was cut inside one."""
        return self._packing(matrix).scheme

    def loaded_bytes(self, matrix: MatrixSlice, float_size: int) -> int:
        scheme, gathered_width = self._packing(matrix)
        width = gathered_width or len(matrix.columns)
        return scheme.packed_bytes(matrix.row_count, width) + gathered_width * _INDEX_BYTES

    def _packing(self, matrix: MatrixSlice) -> _Packing:
        """Foretells what `shard_kernels.packed.packing.pack` will do."""
        scheme = self.scheme
        columns = matrix.columns
        if self.input_groups:
            set_sizes = _count_by_group(self.input_groups, columns)
            has_whole_groups = all(size % scheme.group == 0 for size in set_sizes)
        elif scheme.is_cut_cleanly(columns):
            return _Packing(scheme.for_cut(columns), gathered_width=0)
        else:
            set_sizes = tuple(Counter(column // (scheme.block or scheme.group) for column in columns).values())
            has_whole_groups = False
        width = round_up(sum(round_up(size, LEAST_GROUP) for size in set_sizes), RUN)
        return _Packing(scheme if has_whole_groups else scheme.for_cut(columns, is_scattered=True), width)


@lru_cache(maxsize=1 << 14)  # the planner asks again for each layout that it weighs
def _count_by_group(input_groups: bytes, columns: range) -> tuple[int, ...]:
    return tuple(Counter(array("i", input_groups)[columns.start : columns.stop]).values())
