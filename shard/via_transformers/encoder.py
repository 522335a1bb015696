"""Finds the class with which transformers embeds or reranks for a config.

As a process, it reads `config` and `output` on standard input, and prints as JSON what preflight needs to know.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import transformers

from shard.checkpoint.renaming import in_old_spelling
from shard.via_transformers.architecture import (
    Architecture,
    UnsupportedError,
    find_architecture,
    max_positions,
    read_config,
)
from shard.via_transformers.layouts import Layouts
from shard.via_transformers.saved_names import find_layouts
from shard.via_transformers.scripts.describe import answer_with

_OVERFLOWING_FLOAT16 = ("gemma", "t5")
_LONGEST_WITHOUT_A_LIMIT = 8192  # for relative positions, as in T5, if the tokenizer names no limit either
_COPIES_OF_THE_SCORES = 3  # eager attention holds them with their bias and their softmax
_LONGEST_PLANNED = 512  # where the positions do not run out, this is the usual limit of the tokenizer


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


def describe(question: dict[str, Any]) -> dict[str, Any]:
    output = question["output"]
    model = find_encoder(question["config"], output).build_without_weights()
    config = model.config.get_text_config()
    vocab_size, embedding_size = model.get_input_embeddings().weight.shape
    hidden_size = getattr(config, "hidden_size", embedding_size)
    mlp_size = getattr(config, "intermediate_size", None) or getattr(config, "d_ff", None)
    has_limit = getattr(config, "max_position_embeddings", -1) > 0
    positions = max_positions(model) if has_limit else _LONGEST_WITHOUT_A_LIMIT
    holds_scores = not model._supports_sdpa or not has_limit
    keys = positions if has_limit else _LONGEST_PLANNED
    return {
        "layouts": vars(layouts_of(model, output)),
        "tied": list(model.all_tied_weights_keys),
        "vocab_size": vocab_size,
        "max_positions": positions,
        "hidden_size": hidden_size,
        "mlp_size": mlp_size if isinstance(mlp_size, int) else 4 * hidden_size,
        "float16_safe": not any(name in config.model_type for name in _OVERFLOWING_FLOAT16),
        # Without the scores, there is still a mask.
        "scores_per_token": keys
        * (_COPIES_OF_THE_SCORES * getattr(config, "num_attention_heads", 1) if holds_scores else 1),
    }


if __name__ == "__main__":
    answer_with(describe)
