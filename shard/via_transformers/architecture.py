"""Finds the class that transformers has for a config, if that model can work with a paged cache."""

from collections.abc import Mapping
from typing import Any

import transformers

from shard.architecture.families.vision import VISION_FAMILIES

_ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention", "attention"}


class UnsupportedError(Exception):
    """Its text says why, as the rest of a sentence about the model."""


def find_class(config_json: Mapping[str, Any]) -> tuple[Any, Any]:
    """The config object and the model class. Both are transformers' own: a checkpoint's code is never run."""
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    model_type = config_json["model_type"]
    if model_type not in transformers.CONFIG_MAPPING:
        raise UnsupportedError(
            f"transformers {transformers.__version__} does not know it, and no code from a checkpoint is run"
        )
    config = transformers.CONFIG_MAPPING[model_type].from_dict(dict(config_json))
    if not _is_decoder_only(config):
        if getattr(config, "vision_config", None) is not None:
            raise UnsupportedError(
                "it is a vision-language model whose image encoder is not supported; serve a model for text alone, "
                f"or one of the vision families {', '.join(VISION_FAMILIES)}"
            )
        raise UnsupportedError("it is not a decoder-only causal language model")

    model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    layer_types = getattr(config.get_text_config(), "layer_types", None) or ()
    if others := sorted(set(layer_types) - _ATTENTION_LAYER_TYPES):
        raise UnsupportedError(f"it has {', '.join(others)} layers, whose state does not fit a paged cache")
    if not model_class._supports_attention_backend:
        raise UnsupportedError("transformers does not let its attention be replaced")
    return config, model_class


def _is_decoder_only(config: Any) -> bool:
    has_masked_form = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    is_encoder = has_masked_form and not getattr(config, "is_decoder", False)
    has_causal_form = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return has_causal_form and not is_encoder and not config.is_encoder_decoder
