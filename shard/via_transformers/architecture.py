"""Finds the class that transformers has for a config, if that model can work with a paged cache."""

from collections.abc import Mapping
from typing import Any

import transformers

_ATTENTION = {"full_attention", "sliding_attention", "attention"}


class UnsupportedError(Exception):
    pass


def find_class(settings: Mapping[str, Any]) -> tuple[Any, Any]:
    """The config object and the model class. Only transformers' own classes: never a checkpoint's code."""
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    if settings["model_type"] not in transformers.CONFIG_MAPPING:
        raise UnsupportedError(
            f"transformers {transformers.__version__} does not know it, and no code from a checkpoint is run"
        )
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(dict(settings))
    mapping = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if config.is_encoder_decoder or is_encoder or type(config) not in mapping:
        raise UnsupportedError("it is not a decoder-only causal language model")
    model_class: Any = mapping[type(config)]
    text = config.get_text_config()
    if others := set(getattr(text, "layer_types", None) or ()) - _ATTENTION:
        raise UnsupportedError(f"it has {', '.join(sorted(others))} layers, whose state does not fit a paged cache")
    if not model_class._supports_attention_backend:
        raise UnsupportedError("transformers does not let its attention be replaced")
    return config, model_class
