"""The architectures of GGUF that a native family computes, and how llama.cpp's converter writes each.

To add one, enter it in ARCHITECTURES. If its family reads more of config.json than `configs.common` gives, write a
function beside that one.
"""

from collections.abc import Callable
from typing import NamedTuple

from shard.architecture.gguf import configs
from shard.architecture.gguf.source import Source
from shard.checkpoint.errors import CheckpointError


class Architecture(NamedTuple):
    family: str  # a key of FAMILIES
    own_config: Callable[[Source], configs.Config] = lambda _: {}
    has_rms_norm: bool = True
    # Whether each query and key head has its rows in rotated pairs, where transformers has its two halves.
    pairs_rows: bool = False
    # Whether its layers differ in their sizes and their RoPE. Then `own_config` reads those, and the ROPE_TENSORS.
    varies_by_layer: bool = False


# By general.architecture. For text alone, Qwen's vision models are their language models.
ARCHITECTURES = {
    "llama": Architecture("llama", configs.llama, pairs_rows=True),  # Mistral and Mixtral too
    "mistral3": Architecture("ministral3", configs.mistral3, pairs_rows=True),
    "granite": Architecture("granite", configs.granite, pairs_rows=True),
    "granitemoe": Architecture("granitemoe", configs.granite, pairs_rows=True),
    "qwen2": Architecture("qwen2"),
    "qwen2vl": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3vl": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", configs.qwen3_moe),
    "qwen3vlmoe": Architecture("qwen3_moe", configs.qwen3_moe),
    "qwen35": Architecture("qwen3_5_text", configs.qwen3_5),
    "qwen35moe": Architecture("qwen3_5_moe_text", configs.qwen3_5_moe),
    "gemma2": Architecture("gemma2", configs.gemma2),
    "gemma3": Architecture("gemma3_text", configs.gemma3),
    "gemma4": Architecture("gemma4_text", configs.gemma4, varies_by_layer=True),
    "gpt-oss": Architecture("gpt_oss", configs.gpt_oss),
    "deepseek2": Architecture("deepseek_v3", configs.deepseek),  # Kimi K2 and GLM-4.7-Flash too
    "glm4moe": Architecture("glm4_moe", configs.glm4_moe),
    "phi3": Architecture("phi3", configs.phi3),
    "internlm2": Architecture("internlm2", pairs_rows=True),
    "starcoder2": Architecture("starcoder2", configs.starcoder2, has_rms_norm=False),
    "starcoder": Architecture("gpt_bigcode", configs.gpt2, has_rms_norm=False),
    "gpt2": Architecture("gpt2", configs.gpt2, has_rms_norm=False),
}


def require_family(source: object, name: str) -> Architecture:
    if name == "clip":
        raise CheckpointError(f"{source} is an image encoder (mmproj), and no language model; give the model's file")
    if name not in ARCHITECTURES:
        raise CheckpointError(
            f"{source} has the architecture {name}, and GGUF files load only for {', '.join(ARCHITECTURES)}; "
            "try the model's safetensors checkpoint, which may run through transformers"
        )
    return ARCHITECTURES[name]
