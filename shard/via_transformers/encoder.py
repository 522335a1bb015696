"""Finds the class with which transformers embeds or reranks for a config, and the tensors that it needs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import transformers

from shard.checkpoint.renaming import in_old_spelling
from shard.via_transformers.architecture import Architecture, UnsupportedError, find_architecture, read_config
from shard.via_transformers.layouts import Layouts
from shard.via_transformers.saved_names import find_layouts


def find_encoder(config_json: Mapping[str, Any], output: str) -> Architecture:
    """`output` is as in `PoolingSpec`."""
    if output == "logits":
        return find_architecture(config_json)
    config = read_config(config_json)
    kind = type(config)
    if output == "score":
        classes = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    elif config.is_encoder_decoder or kind().is_encoder_decoder:
        classes = transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    else:
        classes = transformers.MODEL_MAPPING
    if kind not in classes:
        raise UnsupportedError(
            f"transformers has no class that {'scores' if output == 'score' else 'encodes'} text with it"
        )
    model_class: Any = classes[kind]
    if isinstance(model_class, tuple):
        model_class = model_class[0]
    if model_class.main_input_name != "input_ids" or hasattr(model_class, "get_text_features"):
        raise UnsupportedError("it does not give a hidden state for each token of a text alone")
    return Architecture(config, model_class, has_other_inputs=False)


def unused_tensors(model: Any, output: str) -> list[str]:
    """Many checkpoints lack the pooler that only a classifier reads."""
    return [name for name in model.state_dict() if output == "hidden" and name.startswith("pooler.")]


def layouts_of(model: Any, output: str) -> Layouts:
    layouts = find_layouts(model)
    # A base model may have been saved inside one with a head.
    aliases = {
        name: [*layouts.aliases.get(name, ()), layouts.base_prefix + name, layouts.base_prefix + in_old_spelling(name)]
        for shapes in layouts.shapes
        for name in shapes
    }
    return replace(layouts, optional=[*layouts.optional, *unused_tensors(model, output)], aliases=aliases)
