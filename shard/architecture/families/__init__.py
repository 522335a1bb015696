"""The model families. Each is a function from config.json to a ModelSpec, with transformers' defaults.

To add one, write that function in a module of this folder, and enter it in FAMILIES under its `model_type`. If the
family computes something new, such as one more multiplier, give that a field in the spec of the model or of the layer,
and apply it in the matching class of `shard/models/`.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from shard.architecture.families import gemma, gpt2, llama, qwen
from shard.architecture.families.vision import VISION_FAMILIES, read_vision
from shard.architecture.spec import ModelSpec
from shard.checkpoint.config_json import ConfigJson
from shard.checkpoint.errors import CheckpointError
from shard.formats.methods import read_quantization

FAMILIES: dict[str, Callable[[ConfigJson], ModelSpec]] = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "gemma2": gemma.gemma2,
    "phi3": llama.phi3,
    "starcoder2": llama.starcoder2,
    "internlm2": llama.internlm2,
    "gpt2": gpt2.gpt2,
    "gpt_bigcode": gpt2.gpt_bigcode,
    "kclgpt": gpt2.codeshell,
    "codeshell": gpt2.codeshell,
}


def is_native(values: Mapping[str, Any]) -> bool:
    """Whether our own decoder runs the model of this config.json. Raises if transformers could not either."""
    model_type = values.get("model_type")
    if not isinstance(model_type, str):
        raise CheckpointError("config.json has no model_type, so it was not written by transformers")
    return model_type in FAMILIES or model_type in VISION_FAMILIES


def read_spec(values: Mapping[str, Any]) -> ModelSpec:
    quantization = read_quantization(values)
    vision, text_config = read_vision(ConfigJson(values))
    family = text_config.choice("model_type", "", {name: name for name in FAMILIES})
    spec = replace(FAMILIES[family](text_config), quantization=quantization)
    for attention in spec.attentions:
        if attention.heads % attention.kv_heads:
            raise CheckpointError(
                f"config.json has {attention.heads} heads, which {attention.kv_heads} KV heads do not divide"
            )
    return replace(spec, family=vision.kind, vision=vision) if vision else spec
