"""Checkpoints that hold a language model of a native family beside other parts, such as a vision tower."""

from typing import NamedTuple

from shard.checkpoint.config_json import ConfigJson


class _Wrapper(NamedTuple):
    """What transformers assumes where the config is silent."""

    text_type: str
    tied: bool


MULTIMODAL_FAMILIES = {
    "gemma3": _Wrapper("gemma3_text", tied=True),
    "gemma4": _Wrapper("gemma4_text", tied=True),
    "gemma4_unified": _Wrapper("gemma4_unified_text", tied=True),
    "kimi_k25": _Wrapper("deepseek_v3", tied=True),
    "mistral3": _Wrapper("mistral", tied=True),
    "qwen2_5_vl": _Wrapper("qwen2_5_vl_text", tied=False),
    "qwen3_5": _Wrapper("qwen3_5_text", tied=False),
    "qwen3_5_moe": _Wrapper("qwen3_5_moe_text", tied=False),
    "qwen3_vl": _Wrapper("qwen3_vl_text", tied=False),
    "qwen3_vl_moe": _Wrapper("qwen3_vl_moe_text", tied=False),
}


def language_config(config: ConfigJson) -> ConfigJson:
    """That of the language model, with `has_images` set if it is part of such a checkpoint."""
    model_type = config.get("model_type")
    if model_type not in MULTIMODAL_FAMILIES:
        return config
    wrapper = MULTIMODAL_FAMILIES[model_type]
    text = config.section("text_config") if config.get("text_config") else config  # Qwen2.5-VL's is flat
    text_type = text.get("model_type", model_type)
    # Either level may say so. A head of its own in the files still wins.
    is_tied = config.flag("tie_word_embeddings", wrapper.tied) or text.flag("tie_word_embeddings", False)
    settled = {
        "model_type": wrapper.text_type if text_type == model_type else text_type,
        "tie_word_embeddings": is_tied,
        "has_images": True,
    }
    return ConfigJson({**text.values, **settled})
