"""A tensor with one scale for each rectangle of a matrix, as most formats have."""

from dataclasses import dataclass, replace
from typing import Self

from shard.checkpoint.stored import FLOAT_TYPES
from shard.formats.base import ExpectedTensor
from shard.formats.declared import StoredModule, count_groups, describe_groups
from shard.formats.slices import MatrixSlice

EXPONENTS = "uint8"  # the type of scales that are powers of two: a byte e means 2 ** (e - 127)
_PACKED_TYPES = {"float64": "float32", EXPONENTS: "bfloat16"}


@dataclass(frozen=True)
class Scales:
    suffixes: tuple[str, ...]  # that writers give it; once it is fitted, the first is this module's
    rows: int  # the outputs that share a scale, or 0 for all
    group: int  # the inputs that do, or 0 for all
    dtypes: tuple[str, ...] = FLOAT_TYPES  # likewise, once it is fitted
    stored_shape: tuple[int, ...] | None = None  # if it is another spelling of the grid's

    def __str__(self) -> str:
        if self.rows > 1:
            return f"in blocks of {self.rows} by {self.group}"
        return describe_groups(self.group) if self.rows else "by tensor"

    @property
    def packed_type(self) -> str:
        """For `Scheme.scale_type`. It holds every stored value exactly."""
        return _PACKED_TYPES.get(self.dtypes[0], self.dtypes[0])

    def grid(self, matrix: MatrixSlice) -> tuple[int, int]:
        return count_groups(matrix.outputs, self.rows), count_groups(matrix.inputs, self.group)

    def expected(self, matrix: MatrixSlice) -> ExpectedTensor:
        shape = self.grid(matrix) if self.stored_shape is None else self.stored_shape
        return ExpectedTensor(matrix.module + self.suffixes[0], shape, self.dtypes)

    def fitted(self, module: StoredModule) -> Self:
        for suffix in self.suffixes:
            if stored := module.find(suffix):
                dtypes = (stored.dtype,) if stored.dtype in self.dtypes else self.dtypes
                shape = stored.shape if self._may_have(stored.shape, module.matrix) else None
                return replace(self, suffixes=(suffix,), dtypes=dtypes, stored_shape=shape)
        return self

    def _may_have(self, shape: tuple[int, ...], matrix: MatrixSlice) -> bool:
        """A module that was fused after it was quantised by tensor has a scale for each of its parts."""
        is_by_part = not self.rows and _squeezed(shape) == [matrix.fused.parts]
        return is_by_part or _squeezed(shape) == _squeezed(self.grid(matrix))


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
