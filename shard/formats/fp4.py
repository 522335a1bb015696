"""FP4 (e2m1) numbers, two consecutive inputs in a byte, with a scale for each small group: NVFP4 and MXFP4."""

from dataclasses import dataclass, replace
from typing import Self

from shard.formats.base import ExpectedTensor
from shard.formats.declared import DeclaredFormat, StoredModule, count_groups
from shard.formats.scales import EXPONENTS, Scales
from shard.formats.slices import MatrixSlice
from shard_kernels.packed.scheme import FP4_LEVELS, Scheme

BITS = 4
CODES_IN_A_BYTE = 2
_BLOCKS = "_blocks"


@dataclass(frozen=True)
class Fp4Format(DeclaredFormat):
    codes_suffix: str
    scales: Scales
    global_scale: Scales | None = None  # NVFP4 has one, since its other scales are FP8
    global_scale_divides: bool = False

    def __str__(self) -> str:
        return "NVFP4" if self.global_scale else "MXFP4"

    @property
    def scheme(self) -> Scheme:
        has_row_scales = self.global_scale is not None
        return Scheme(BITS, self.scales.group, self.scales.packed_type, FP4_LEVELS, has_row_scales=has_row_scales)

    def stored_tensors(self, matrix: MatrixSlice) -> dict[str, ExpectedTensor]:
        shape: tuple[int, ...] = (matrix.outputs, count_groups(matrix.inputs, CODES_IN_A_BYTE))
        if self.codes_suffix == _BLOCKS:
            shape = (*self.scales.grid(matrix), self.scales.group // CODES_IN_A_BYTE)
        tensors = {
            "codes": ExpectedTensor(matrix.module + self.codes_suffix, shape, ("uint8",)),
            "scales": self.scales.expected(matrix),
        }
        if self.global_scale:
            tensors["global_scale"] = self.global_scale.expected(matrix)
        return tensors

    def fitted(self, module: StoredModule) -> Self:
        global_scale = self.global_scale.fitted(module) if self.global_scale else None
        return replace(self, scales=self.scales.fitted(module), global_scale=global_scale)


_NV_SCALES = Scales((".weight_scale",), rows=1, group=16, dtypes=("float8_e4m3fn",))
_MX_SCALES = Scales((".weight_scale",), rows=1, group=32, dtypes=(EXPONENTS,))

COMPRESSED_NVFP4 = Fp4Format(
    ".weight_packed", _NV_SCALES, Scales((".weight_global_scale",), rows=0, group=0), global_scale_divides=True
)
MODELOPT_NVFP4 = Fp4Format(".weight", _NV_SCALES, Scales((".weight_scale_2",), rows=0, group=0))
COMPRESSED_MXFP4 = Fp4Format(".weight_packed", _MX_SCALES)
MXFP4_BLOCKS = Fp4Format(_BLOCKS, replace(_MX_SCALES, suffixes=("_scales",)))
