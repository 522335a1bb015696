"""The unit in which a table of parameters is written."""

from dataclasses import dataclass
from math import prod


@dataclass(frozen=True)
class TensorSlice:
    """A rank's part of a stored tensor. Rows and columns are those of [out, in], after any transposing."""

    tensor: str
    shape: tuple[int, ...]  # as stored
    rows: tuple[range, ...]
    columns: range | None = None  # None for anything but a matrix that multiplies
    transposed: bool = False

    @property
    def elements(self) -> int:
        return sum(map(len, self.rows)) * (prod(self.shape[1:]) if self.columns is None else len(self.columns))
