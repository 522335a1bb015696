"""Asks transformers under which names and in which shapes a model's tensors may have been saved."""

import copy
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion

from shard.via_transformers.layouts import Layouts

# Llama 4 stacks its experts as [expert, input, output]. Quantisers save a matrix for each, and transformers' own
# conversions know nothing of that.
_LLAMA4_STACK = re.compile(r"(.*\.feed_forward\.experts)\.(gate_up_proj|down_proj)")
_LLAMA4_MATRICES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def find_layouts(model: Any) -> Layouts:
    """`model` is on the meta device."""
    in_memory = {name: tensor for name, tensor in model.state_dict().items() if tensor.numel()}
    tied = model.all_tied_weights_keys  # from each tied tensor to the one whose values it has
    ignorable = model._keys_to_ignore_on_load_missing or ()
    optional = {name for name in in_memory if name in tied or any(re.search(each, name) for each in ignorable)}
    integers = {name for name, tensor in in_memory.items() if not tensor.is_floating_point()}

    def as_saved(names: set[str]) -> dict[str, Tensor]:
        return revert_weight_conversion(model, {name: in_memory[name] for name in names}) if names else {}

    def in_any_layout(names: set[str]) -> list[str]:
        return sorted({*names, *as_saved(names)})

    shapes = [_shapes(as_saved(set(in_memory))), _shapes(in_memory)]
    if model.config.get_text_config().model_type == "llama4_text":
        shapes.insert(1, _with_separate_experts(shapes[0]))
    if (older := _shapes(_with_dropped_prefixes(model, in_memory))) not in shapes:
        shapes.insert(-1, older)

    base_prefix = f"{model.base_model_prefix}."
    aliases: dict[str, list[str]] = {}
    for name, tensor in in_memory.items():
        if re.search(r"\.\d+\.", name):
            continue
        # Outside the layers, some renamings apply only where the base model's prefix is missing.
        unprefixed = revert_weight_conversion(model, {name.removeprefix(base_prefix): tensor})
        copies = {each for each, source in tied.items() if source == name}
        if len(unprefixed) == 1:
            aliases |= {each: [*unprefixed, *in_any_layout(copies)] for each in in_any_layout({name})}
    return Layouts(shapes, in_any_layout(optional), in_any_layout(integers), aliases, base_prefix)


def _with_dropped_prefixes(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Published CLIP and SigLIP towers have `vision_model.` in their names, which transformers reads but drops.

    It saves such a prefix only for a model that was loaded with it, so this poses as one.
    """
    loaded = copy.copy(model)
    loaded._weight_conversions = get_model_conversion_mapping(model, add_legacy=False)
    return dict(revert_weight_conversion(loaded, tensors))


def separate_experts(stack: str, experts: int) -> list[list[str]]:
    """For each expert of one of Llama 4's stacks, the matrices that are its outputs in turn. Otherwise nothing."""
    match = _LLAMA4_STACK.fullmatch(stack)
    if not match:
        return []
    return [[f"{match[1]}.{expert}.{each}.weight" for each in _LLAMA4_MATRICES[match[2]]] for expert in range(experts)]


def _with_separate_experts(shapes: Mapping[str, list[int]]) -> dict[str, list[int]]:
    separate = {}
    for name, shape in shapes.items():
        experts = separate_experts(name, shape[0]) if len(shape) == 3 else []
        if not experts:
            separate[name] = shape
        for matrices in experts:
            separate |= {matrix: [shape[2] // len(matrices), shape[1]] for matrix in matrices}
    return separate


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in tensors.items()}
