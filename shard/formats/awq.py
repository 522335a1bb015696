"""AWQ's gemm layout: 4-bit codes with zero points, stored as [inputs, outputs] with eight outputs in a word."""

from dataclasses import dataclass, replace
from typing import Self

from shard.formats.base import ExpectedTensor
from shard.formats.declared import DeclaredFormat, StoredModule, count_groups, describe_groups, words_for
from shard.formats.slices import MatrixSlice
from shard_kernels.packed.scheme import Scheme

BITS = 4
SCALE_TYPES = ("float16", "bfloat16", "float32")


@dataclass(frozen=True)
class AwqFormat(DeclaredFormat):
    group: int
    scale_type: str = SCALE_TYPES[0]

    def __str__(self) -> str:
        return f"AWQ {BITS}-bit {describe_groups(self.group)}"

    @property
    def scheme(self) -> Scheme:
        return Scheme(BITS, self.group, self.scale_type, has_zeros=True)

    def stored_tensors(self, matrix: MatrixSlice) -> dict[str, ExpectedTensor]:
        words = words_for(matrix.outputs, BITS)
        groups = count_groups(matrix.inputs, self.group)
        return {
            "codes": ExpectedTensor(f"{matrix.module}.qweight", (matrix.inputs, words), ("int32",)),
            "zeros": ExpectedTensor(f"{matrix.module}.qzeros", (groups, words), ("int32",)),
            "scales": ExpectedTensor(f"{matrix.module}.scales", (groups, matrix.outputs), SCALE_TYPES),
        }

    def fitted(self, module: StoredModule) -> Self:
        return replace(self, scale_type=find_scale_type(module))


def find_scale_type(module: StoredModule) -> str:
    """GPTQ keeps its scales in the same way."""
    scales = module.find(".scales")
    return scales.dtype if scales and scales.dtype in SCALE_TYPES else SCALE_TYPES[0]
