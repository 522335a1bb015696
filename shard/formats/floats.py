"""The formats of a matrix that is not quantised in its checkpoint."""

from dataclasses import dataclass

from shard.formats.base import ExpectedTensor, PackedFormat, WeightFormat
from shard.formats.slices import MatrixSlice
from shard_kernels.packed.scheme import INT4, INT6, INT8, Scheme

# For each value of `model.quantize`, the scheme of the layers and that of the head, whose errors nothing averages out.
ROUNDINGS = {"int8": (INT8, INT8), "int4": (INT4, INT6)}


@dataclass(frozen=True)
class FloatFormat(WeightFormat):
    """One tensor of 16-bit or wider floats, which is used in place. A subclass has a converter that gives floats."""

    def __str__(self) -> str:
        return "floats"

    def stored_tensors(self, matrix: MatrixSlice) -> dict[str, ExpectedTensor]:
        shape = (matrix.inputs, matrix.outputs) if matrix.transposed else (matrix.outputs, matrix.inputs)
        return {"weight": ExpectedTensor(f"{matrix.module}.weight", shape)}

    def loaded_bytes(self, matrix: MatrixSlice, float_size: int) -> int:
        return matrix.row_count * len(matrix.columns) * float_size


FLOATS = FloatFormat()


@dataclass(frozen=True)
class RoundedFormat(PackedFormat):
    """Stored as floats, and rounded while it loads. Each rank rounds its own part."""

    source: FloatFormat
    target: Scheme

    def __str__(self) -> str:
        return f"floats rounded to {self.target}"

    @property
    def scheme(self) -> Scheme:
        return self.target

    def stored_tensors(self, matrix: MatrixSlice) -> dict[str, ExpectedTensor]:
        return self.source.stored_tensors(matrix)

    def packed_scheme(self, matrix: MatrixSlice) -> Scheme:
        return self.target

    def loaded_bytes(self, matrix: MatrixSlice, float_size: int) -> int:
        return self.target.packed_bytes(matrix.row_count, len(matrix.columns))
