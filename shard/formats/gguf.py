"""The formats of a matrix in a GGUF file. A quantised one is rows of blocks, each with its codes and its scales."""

from dataclasses import dataclass
from typing import NamedTuple

from shard.formats.base import ExpectedTensor, PackedFormat
from shard.formats.floats import FloatFormat
from shard.formats.slices import MatrixSlice
from shard_kernels.packed.scheme import FP4_LEVELS, Scheme

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class BlockType(NamedTuple):
    weights: int  # in one block
    size: int  # of one block, in bytes
    scheme: Scheme


def _from_zero(bits: int, group: int, block: int = 0) -> Scheme:
    """A type with minimums counts its levels from 0. Where a table cannot say so, the zeros undo the centring."""
    table = tuple(range(16)) if bits == 4 else ()
    return Scheme(bits, group, "float16", table=table, block=block, has_zeros=not table, has_minimums=True)


BLOCK_TYPES = {
    "Q8_0": BlockType(32, 34, Scheme(8, 32, "float16")),
    "Q4_0": BlockType(32, 18, Scheme(4, 32, "float16")),
    "Q4_1": BlockType(32, 20, _from_zero(4, 32)),
    "Q5_0": BlockType(32, 22, Scheme(5, 32, "float16")),
    "Q5_1": BlockType(32, 24, _from_zero(5, 32)),
    "Q2_K": BlockType(256, 84, _from_zero(2, 256, block=16)),
    "Q3_K": BlockType(256, 110, Scheme(3, 256, "float16", block=16)),
    "Q4_K": BlockType(256, 144, _from_zero(4, 256, block=32)),
    "Q5_K": BlockType(256, 176, _from_zero(5, 256, block=32)),
    "Q6_K": BlockType(256, 210, Scheme(6, 256, "float16", block=16)),
    "IQ4_NL": BlockType(32, 18, Scheme(4, 32, "float16", table=_IQ4_LEVELS)),
    "IQ4_XS": BlockType(256, 136, Scheme(4, 256, "float16", table=_IQ4_LEVELS, block=32)),
    "MXFP4": BlockType(32, 17, Scheme(4, 32, "bfloat16", table=FP4_LEVELS)),
    "NVFP4": BlockType(64, 36, Scheme(4, 16, "float8_e4m3fn", table=FP4_LEVELS, has_row_scales=True)),
    "TQ1_0": BlockType(256, 54, Scheme(2, 256, "float16")),
    "TQ2_0": BlockType(256, 66, Scheme(2, 256, "float16")),
}


@dataclass(frozen=True)
class PairedFloats(FloatFormat):
    """Queries or keys, of which each head has its rows in the pairs that RoPE rotates."""

    paired_rows: int = 0


@dataclass(frozen=True)
class GgufBlocks(PackedFormat):
    kind: str  # a key of BLOCK_TYPES
    paired_rows: int = 0
    has_scale: bool = False  # one more for the whole matrix, as NVFP4 may have

    def __str__(self) -> str:
        return self.kind

    @property
    def scheme(self) -> Scheme:
        return BLOCK_TYPES[self.kind].scheme

    @property
    def input_unit(self) -> int:
        return BLOCK_TYPES[self.kind].weights

    def stored_tensors(self, matrix: MatrixSlice) -> dict[str, ExpectedTensor]:
        row_bytes = matrix.inputs // self.input_unit * BLOCK_TYPES[self.kind].size
        tensors = {"weight": ExpectedTensor(f"{matrix.module}.weight", (matrix.outputs, row_bytes), ("uint8",))}
        if self.has_scale:
            tensors["scale"] = ExpectedTensor(f"{matrix.module}.scale", (1,))
        return tensors
