"""GPTQ's layout: codes stored as [inputs, outputs] with consecutive inputs in a word, and zero points."""

from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import Literal, Self

from shard.checkpoint.errors import CheckpointError
from shard.formats.act_order import expected_groups, read_scattered_groups
from shard.formats.awq import SCALE_TYPES, find_scale_type
from shard.formats.base import ExpectedTensor
from shard.formats.declared import WORD_BITS, DeclaredFormat, StoredModule, count_groups, describe_groups, words_for
from shard.formats.slices import MatrixSlice
from shard_kernels.packed.scheme import Scheme

VERSIONS: dict[str, Literal[1, 2]] = {"gptq": 1, "gptq_v2": 2}  # by checkpoint_format


@dataclass(frozen=True)
class GptqFormat(DeclaredFormat):
    bits: int
    group: int
    version: Literal[1, 2]  # the first stores each zero point less one
    is_symmetric: bool  # then every zero point is the middle code, and the kernels need none
    has_group_tensor: bool  # act-order needs it, and most other files have it too
    scale_type: str = SCALE_TYPES[0]
    scattered_groups: bytes = field(default=b"", repr=False)

    def __str__(self) -> str:
        act_order = " with act-order" if self.scattered_groups else ""
        return f"GPTQ {self.bits}-bit {describe_groups(self.group)}{act_order}"

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.bits, self.group, self.scale_type, has_zeros=not self.is_symmetric)

    @property
    def input_groups(self) -> bytes:
        return self.scattered_groups

    def stored_tensors(self, matrix: MatrixSlice) -> dict[str, ExpectedTensor]:
        module = matrix.module
        groups = count_groups(matrix.inputs, self.group)
        codes_shape = (words_for(matrix.inputs, self.bits), matrix.outputs)
        tensors = {
            "codes": ExpectedTensor(f"{module}.qweight", codes_shape, ("int32",)),
            "zeros": ExpectedTensor(f"{module}.qzeros", (groups, words_for(matrix.outputs, self.bits)), ("int32",)),
            "scales": ExpectedTensor(f"{module}.scales", (groups, matrix.outputs), SCALE_TYPES),
        }
        if self.has_group_tensor:
            tensors["groups"] = expected_groups(matrix, ".g_idx")
        return tensors

    def fitted(self, module: StoredModule) -> Self:
        has_group_tensor = self.has_group_tensor or module.find(".g_idx") is not None
        return replace(self, scale_type=find_scale_type(module), has_group_tensor=has_group_tensor)

    def inspected(self, module: StoredModule) -> Self:
        scattered_groups = read_scattered_groups(module, ".g_idx", self.group)
        return replace(self, is_symmetric=self._has_middle_zeros(module), scattered_groups=scattered_groups)

    def _has_middle_zeros(self, module: StoredModule) -> bool:
        """Judges by the first zero points. The converter checks the others."""
        if not self.is_symmetric:
            return False
        sample = module.read(".qzeros")
        for checkpoint_format, version in VERSIONS.items():
            if sample != bytes(islice(cycle(self._middle_zeros(version)), len(sample))):
                continue
            if version != self.version:
                raise CheckpointError(
                    f"config.json calls for GPTQ v{self.version}, but tensor {module.matrix.module}.qzeros has the "
                    f"zero points of v{version}; "
                    f'set checkpoint_format to "{checkpoint_format}" in its quantization_config'
                )
            return True
        return False

    def _middle_zeros(self, version: int) -> bytes:
        """The words that hold 32 of them."""
        middle = self.scheme.centre
        stored = middle - 1 if version == 1 else middle
        stream = sum(stored << (index * self.bits) for index in range(WORD_BITS))
        return stream.to_bytes(WORD_BITS * self.bits // 8, "little")
