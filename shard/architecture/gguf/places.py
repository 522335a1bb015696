"""Where in the files each tensor is that a model needs. That of an expert is one piece of a stack.

Nothing is copied, so weight formats know only single matrices.
"""

import re
from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from shard.architecture.gguf.parts import EXPERTS
from shard.architecture.spec import ModelSpec
from shard.architecture.tensors import whole_table
from shard.checkpoint.gguf.header import GgufTensor
from shard.formats.slices import MatrixSlice

_OF_AN_EXPERT = re.compile(rf"(?P<layer>.*\.){EXPERTS}\.(?P<expert>\d+)\.(?P<matrix>gate|up|down)_proj")
_FUSED = ("gate", "up")  # in this order, for each expert


class Place(NamedTuple):
    tensor: str  # its name in the files
    shape: tuple[int, ...]  # of what is needed
    piece: int = 0
    pieces: int = 1  # of that shape, one after another
    is_matrix: bool = False  # only those can be quantised

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.shape if self.pieces == 1 else (self.pieces, *self.shape)

    def fits(self, tensor: GgufTensor) -> bool:
        """Writers differ in how they group the rows, such as by head, and in whether they keep dimensions of 1."""
        has_its_rows = tensor.shape[-1:] == self.shape[-1:] or self.shape == (1,)
        return has_its_rows and prod(tensor.shape) == prod(self.whole_shape)


def find_places(spec: ModelSpec, tensors: Mapping[str, GgufTensor]) -> dict[str, Place]:
    """By the names that the spec has for them. The files may turn out to lack some."""
    experts = max((mixture.experts for mixture in spec.mixtures), default=0)
    places = {}
    for entry in whole_table(spec).values():
        if not isinstance(entry, MatrixSlice):
            places[entry.tensor] = Place(entry.tensor, entry.shape)
            continue
        module, piece, pieces = _stored_module(entry.module, experts, tensors)
        weight = Place(f"{module}.weight", (entry.outputs, entry.inputs), piece, pieces, is_matrix=True)
        places[f"{entry.module}.weight"] = weight
        if entry.has_bias:
            places[f"{entry.module}.bias"] = Place(f"{module}.bias", (entry.outputs,), piece, pieces)
        scale = f"{module}.scale"
        is_nvfp4 = weight.tensor in tensors and tensors[weight.tensor].kind == "NVFP4"
        is_applied_by_router = pieces > 1 and scale in places  # as Gemma 4's scale for each expert is
        if is_nvfp4 and scale in tensors and not is_applied_by_router:
            places[f"{entry.module}.scale"] = Place(scale, (1,), piece, pieces)
    return places


def _stored_module(module: str, experts: int, tensors: Mapping[str, GgufTensor]) -> tuple[str, int, int]:
    """Its name in the files, and which of how many pieces of that it is."""
    found = _OF_AN_EXPERT.fullmatch(module)
    if not found:
        return module, 0, 1
    layer, expert, matrix = found.groups()
    fused = f"{layer}ffn_gate_up_exps"
    if matrix in _FUSED and f"{fused}.weight" in tensors:
        return fused, 2 * int(expert) + _FUSED.index(matrix), 2 * experts
    return f"{layer}ffn_{matrix}_exps", int(expert), experts
