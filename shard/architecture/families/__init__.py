"""The model families. Each is a function from config.json to a ModelSpec, with transformers' defaults.

To add one, write that function in a module of this folder, and enter it in FAMILIES under its `model_type`. If the
family computes something new, such as one more multiplier, give that a field in the spec of the model or of the layer,
and apply it in the matching class of `shard/models/`.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from shard.architecture.families import deepseek, gemma, gpt2, gpt_oss, granite, llama, qwen
from shard.architecture.families.multimodal import MULTIMODAL_FAMILIES, language_config
from shard.architecture.families.vision import VISION_FAMILIES, read_vision
from shard.architecture.spec import ModelSpec
from shard.checkpoint.config_json import ConfigJson
from shard.checkpoint.errors import CheckpointError
from shard.formats.methods import read_quantization

FAMILIES: dict[str, Callable[[ConfigJson], ModelSpec]] = {
    "codeshell": gpt2.codeshell,
    "deepseek_v3": deepseek.deepseek_v3,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma.gemma4,
    "gemma4_unified_text": gemma.gemma4_unified,
    "glm4_moe": deepseek.glm4_moe,
    "glm4_moe_lite": deepseek.glm4_moe_lite,
    "gpt2": gpt2.gpt2,
    "gpt_bigcode": gpt2.gpt_bigcode,
    "gpt_oss": gpt_oss.gpt_oss,
    "granite": granite.granite,
    "granitemoe": granite.granitemoe,
    "granitemoehybrid": granite.granitemoehybrid,
    "internlm2": llama.internlm2,
    "kclgpt": gpt2.codeshell,
    "kimi_k2": deepseek.deepseek_v3,
    "llama": llama.llama,
    "ministral3": llama.ministral3,
    "mistral": llama.mistral,
    "phi3": llama.phi3,
    "qwen2": qwen.qwen2,
    "qwen2_5_vl_text": qwen.qwen2_5_vl,
    "qwen3": qwen.qwen3,
    "qwen3_5_moe_text": qwen.qwen3_5_moe,
    "qwen3_5_text": qwen.qwen3_5,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_vl_moe_text": qwen.qwen3_vl_moe,
    "qwen3_vl_text": qwen.qwen3_vl,
    "starcoder2": llama.starcoder2,
}


def is_native(values: Mapping[str, Any]) -> bool:
    """Whether our own decoder runs the model of this config.json. Raises if transformers could not either."""
    if not isinstance(values.get("model_type"), str):
        raise CheckpointError("config.json has no model_type, so it was not written by transformers")
    config = language_config(ConfigJson(values))
    model_type = str(config.get("model_type"))
    if model_type == "granitemoehybrid":
        return not granite.has_mamba_layers(config)
    return model_type in FAMILIES or model_type in VISION_FAMILIES


def read_spec(values: Mapping[str, Any]) -> ModelSpec:
    quantization = read_quantization(values)
    vision, text_config = read_vision(language_config(ConfigJson(values)))
    family = text_config.choice("model_type", "", {name: name for name in FAMILIES})
    spec = replace(FAMILIES[family](text_config), quantization=quantization)
    for part in spec.parts:
        part.check()
    if values["model_type"] in MULTIMODAL_FAMILIES:
        return replace(spec, family=values["model_type"], has_other_parts=True)
    return replace(spec, family=vision.kind, vision=vision) if vision else spec
