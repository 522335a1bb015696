"""Integers or FP8 numbers stored as [outputs, inputs], with a grid of scales: compressed-tensors, fp8 and ModelOpt."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

from shard.checkpoint.errors import CheckpointError
from shard.formats.act_order import expected_groups, read_scattered_groups
from shard.formats.base import ExpectedTensor
from shard.formats.declared import DeclaredFormat, StoredModule, words_for
from shard.formats.scales import Scales
from shard.formats.slices import MatrixSlice
from shard_kernels.packed.scheme import Scheme

_ZEROS = ".weight_zero_point"
_GROUPS = ".weight_g_idx"


@dataclass(frozen=True)
class ScaledFormat(DeclaredFormat):
    # A byte for each weight, or words of consecutive inputs, in which a code is the signed value plus the middle code.
    storage: Literal["int8", "float8_e4m3fn", "int32"]
    bits: int
    scales: Scales
    zeros: Literal["int8", "int32"] | None = None  # their type; as words they are packed along the outputs
    has_group_tensor: bool = False
    scattered_groups: bytes = field(default=b"", repr=False)

    def __str__(self) -> str:
        kind = "FP8" if self.scheme.is_fp8 else f"int{self.bits}"
        act_order = " with act-order" if self.scattered_groups else ""
        return f"{kind} {self.scales}{act_order}"

    @property
    def scheme(self) -> Scheme:
        is_fp8 = self.storage == "float8_e4m3fn"
        return Scheme(self.bits, self.scales.group, self.scales.packed_type, is_fp8=is_fp8, has_zeros=bool(self.zeros))

    @property
    def input_groups(self) -> bytes:
        return self.scattered_groups

    def stored_tensors(self, matrix: MatrixSlice) -> dict[str, ExpectedTensor]:
        module = matrix.module
        if self.storage == "int32":
            shape = (matrix.outputs, words_for(matrix.inputs, self.bits))
            codes = ExpectedTensor(f"{module}.weight_packed", shape, (self.storage,))
        else:
            codes = ExpectedTensor(f"{module}.weight", (matrix.outputs, matrix.inputs), (self.storage,))
        tensors = {"codes": codes, "scales": self.scales.expected(matrix)}
        if self.zeros == "int32":
            rows, groups = self.scales.grid(matrix)
            tensors["zeros"] = ExpectedTensor(module + _ZEROS, (words_for(rows, self.bits), groups), (self.zeros,))
        elif self.zeros:
            tensors["zeros"] = ExpectedTensor(module + _ZEROS, tensors["scales"].shape, (self.zeros,))
        if self.has_group_tensor:
            tensors["groups"] = expected_groups(matrix, _GROUPS)
        return tensors

    def fitted(self, module: StoredModule) -> Self:
        zeros = self.zeros
        stored_zeros = module.find(_ZEROS)
        if zeros and stored_zeros and stored_zeros.dtype == "int8":  # older writers did not pack them
            zeros = "int8"
        has_group_tensor = self.has_group_tensor or module.find(_GROUPS) is not None
        return replace(self, scales=self.scales.fitted(module), zeros=zeros, has_group_tensor=has_group_tensor)

    def inspected(self, module: StoredModule) -> Self:
        if not self.zeros and any(module.read(_ZEROS)):
            raise CheckpointError(
                f"config.json calls for symmetric weights, but tensor {module.matrix.module}{_ZEROS} holds zero "
                "points; use the config.json that was saved with these weights"
            )
        return replace(self, scattered_groups=read_scattered_groups(module, _GROUPS, self.scales.group))
