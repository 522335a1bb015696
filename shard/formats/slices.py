"""The entries of a model's table of parameters. Each says which part of the checkpoint one rank needs."""

from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple, Self


@dataclass(frozen=True)
class TensorSlice:
    """A rank's part of one stored tensor. Rows and columns are those of [outputs, inputs], after any transposing."""

    tensor: str  # its name in the checkpoint
    shape: tuple[int, ...]  # of the whole tensor, as it is stored
    rows: tuple[range, ...]
    columns: range | None = None  # set only for a matrix that a back end multiplies with or looks rows up in
    transposed: bool = False  # whether it is stored as [inputs, outputs]

    @classmethod
    def whole(cls, tensor: str, *shape: int) -> Self:
        return cls(tensor, shape, (range(shape[0]),))

    @property
    def elements(self) -> int:
        row_length = prod(self.shape[1:]) if self.columns is None else len(self.columns)
        return sum(map(len, self.rows)) * row_length


class FusedPart(NamedTuple):
    """Which of the matrices in one module is meant, such as the keys' among those of queries, keys and values."""

    part: int
    parts: int


_ALONE = FusedPart(part=0, parts=1)


@dataclass(frozen=True)
class MatrixSlice:
    """A rank's part of a linear layer, whichever tensors its weight format keeps it in."""

    module: str  # what the names of its tensors start with, such as "model.layers.0.mlp.up_proj"
    outputs: int  # of the whole layer
    inputs: int
    rows: tuple[range, ...]  # this rank's outputs
    columns: range  # this rank's inputs
    has_bias: bool = False
    transposed: bool = False
    fused: FusedPart = _ALONE
    as_floats: bool = False  # whether it is decoded while it loads, if it is quantised, and is never rounded

    @classmethod
    def whole(cls, module: str, outputs: int, inputs: int) -> Self:
        return cls(module, outputs, inputs, (range(outputs),), range(inputs))

    @property
    def row_count(self) -> int:
        return sum(map(len, self.rows))

    @property
    def bias(self) -> TensorSlice | None:
        """A bias is a float tensor in every format."""
        if not self.has_bias:
            return None
        return TensorSlice(f"{self.module}.bias", (self.outputs,), self.rows)


def mark_fused(matrices: dict[str, MatrixSlice]) -> dict[str, MatrixSlice]:
    """Tells these matrices their places in the module that holds them all, if one does."""
    if len({matrix.module for matrix in matrices.values()}) > 1:
        return matrices
    places = enumerate(matrices.items())
    return {key: replace(matrix, fused=FusedPart(part, len(matrices))) for part, (key, matrix) in places}


ParameterTable = dict[str, TensorSlice | MatrixSlice]
"""By our own name for each parameter, which is the same in every family."""


def within(name: str, table: ParameterTable) -> ParameterTable:
    """The parameters of a part, by their names in what holds that part."""
    return {f"{name}.{key}": entry for key, entry in table.items()}
