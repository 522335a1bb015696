"""Lets a checkpoint that stacks a layer's experts in a few tensors be read as if each expert had its own.

Nothing is copied: an expert's tensor is a place in the file, with strides. So weight formats know only one layout.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

from shard.architecture.layers.mixture import MixtureSpec
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.stored import ITEM_SIZES, StoredTensor

_STACKED = re.compile(r"(?P<experts>.*\.experts)\.(?P<matrix>gate_up_proj|gate_proj|up_proj|down_proj)(?P<suffix>.*)")
# Granite's published names, and those that transformers has for the same tensors.
_GRANITE_NAMES = {
    ".block_sparse_moe.input_linear.": ".block_sparse_moe.experts.gate_up_proj.",
    ".block_sparse_moe.output_linear.": ".block_sparse_moe.experts.down_proj.",
    ".block_sparse_moe.router.layer.": ".block_sparse_moe.router.",
}
# What follows a stacked tensor's name, and what would follow an expert's module. Otherwise "_" just becomes ".".
_SUFFIXES = {
    "": ".weight",
    "_scale": ".weight_scale",
    "_scale_inv": ".weight_scale_inv",
    "_blocks": "_blocks",
    "_scales": "_scales",
}
_NEVER_TRANSPOSED = ("_blocks", "_scales")


def unstack_experts(found: Mapping[str, StoredTensor], mixture: MixtureSpec) -> dict[str, StoredTensor]:
    """All tensors, with those of single experts in place of the stacked ones."""
    tensors: dict[str, StoredTensor] = {}
    stacked = []
    for name, tensor in found.items():
        for published, usual in _GRANITE_NAMES.items():
            name = name.replace(published, usual)
        match = _STACKED.fullmatch(name)
        if match and tensor.dtype in ITEM_SIZES:
            suffix = _SUFFIXES.get(match["suffix"]) or "." + match["suffix"][1:]
            stacked.append((match["experts"], match["matrix"], suffix, tensor))
        else:
            tensors[name] = tensor

    # One of a layer's matrices may be square, but never all of them.
    outputs = {"gate_up_proj": 2 * mixture.size, "down_proj": mixture.hidden_size}
    transposed = {
        experts
        for experts, matrix, suffix, tensor in stacked
        if suffix == ".weight" and tensor.shape[1:2] != (outputs.get(matrix, mixture.size),)
    }
    for experts, matrix, suffix, tensor in stacked:
        is_transposed = experts in transposed and len(tensor.shape) == 3 and suffix not in _NEVER_TRANSPOSED
        _require_experts(f"{experts}.{matrix}", suffix, tensor, mixture.experts)
        for index in range(mixture.experts):
            own = _of_expert(tensor, index, is_transposed=is_transposed)
            for part, view in _parts(matrix, own, mixture).items():
                tensors[f"{experts}.{index}.{part}{suffix}"] = view
    return tensors


def _require_experts(module: str, suffix: str, tensor: StoredTensor, experts: int) -> None:
    is_one_number = tensor.span == 1
    if not is_one_number and tensor.shape[0] != experts:
        raise CheckpointError(
            f"{module} stacks {tensor.shape[0]} experts in its {suffix[1:]}, but config.json calls for {experts}"
        )


def _of_expert(tensor: StoredTensor, index: int, *, is_transposed: bool) -> StoredTensor:
    if tensor.span == 1:  # a scale that all experts share
        return tensor
    own = replace(tensor, shape=tensor.shape[1:], strides=tensor.strides[1:], offset=_offset_of_row(tensor, index))
    return replace(own, shape=own.shape[::-1], strides=own.strides[::-1]) if is_transposed else own


def _parts(matrix: str, tensor: StoredTensor, mixture: MixtureSpec) -> dict[str, StoredTensor]:
    """A tensor that cannot be divided stays whole in both parts, and is refused if that does not fit them."""
    if matrix != "gate_up_proj":
        return {matrix: tensor}
    if not _can_be_halved(tensor, mixture):
        return {"gate_proj": tensor, "up_proj": tensor}
    rows = tensor.shape[0] // 2
    step = 2 if mixture.interleaved else 1
    first_of_up = 1 if mixture.interleaved else rows
    gate = replace(tensor, shape=(rows, *tensor.shape[1:]), strides=(tensor.strides[0] * step, *tensor.strides[1:]))
    return {"gate_proj": gate, "up_proj": replace(gate, offset=_offset_of_row(tensor, first_of_up))}


def _can_be_halved(tensor: StoredTensor, mixture: MixtureSpec) -> bool:
    """Scales by block can be only if no block has rows of both gate and up. Blocks are powers of two."""
    rows = tensor.shape[0] if tensor.shape else 1
    if rows == 2 * mixture.size or tensor.shape == (2,):
        return True
    block, remainder = divmod(2 * mixture.size, rows)
    return rows % 2 == 0 and not remainder and block.bit_count() == 1 and not mixture.interleaved


def _offset_of_row(tensor: StoredTensor, row: int) -> int:
    return tensor.offset + row * tensor.strides[0] * ITEM_SIZES[tensor.dtype]
