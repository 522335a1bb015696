"""The formats of a checkpoint that is not quantised."""

from shard.formats.base import WeightFormat
from shard.formats.slices import MatrixSlice, TensorSlice

_SCALE_BYTES = 4  # a float32


class FloatFormat(WeightFormat):
    """One tensor of 16-bit or wider floats, which is used as it is."""

    form = "float"

    def stored_tensors(self, matrix: MatrixSlice) -> dict[str, TensorSlice]:
        shape = (matrix.inputs, matrix.outputs) if matrix.transposed else (matrix.outputs, matrix.inputs)
        return {"weight": TensorSlice(f"{matrix.module}.weight", shape, matrix.rows, matrix.columns, matrix.transposed)}

    def loaded_bytes(self, matrix: MatrixSlice, float_size: int) -> int:
        return matrix.row_count * len(matrix.columns) * float_size


class RoundedToInt8(FloatFormat):
    """Stored as floats, and rounded while it loads: a byte for each weight, and a scale for each row."""

    form = "int8"

    def loaded_bytes(self, matrix: MatrixSlice, float_size: int) -> int:
        return matrix.row_count * (len(matrix.columns) + _SCALE_BYTES)
