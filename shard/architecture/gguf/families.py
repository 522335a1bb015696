"""The architectures of GGUF that a native family computes, and how llama.cpp's converter writes each.

To add one, enter it in ARCHITECTURES. If its family reads more of config.json than the keys that `spec.py` gives every
family, write a function that makes them from the metadata.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.gguf.header import Metadata

_GEMMA2_27B_LAYERS = 46


def _gemma2(keys: Metadata) -> dict[str, Any]:
    per_head = keys.count("embedding_length") // keys.count("attention.head_count")
    # No key gives the scale of the scores. Only the 27B model does not take it from the size of a head.
    is_27b = keys.count("block_count") == _GEMMA2_27B_LAYERS
    return {
        "query_pre_attn_scalar": per_head if is_27b else keys.count("attention.key_length", per_head),
        "sliding_window": keys.count("attention.sliding_window", 4096),
        "attn_logit_softcapping": keys.number("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30.0),
    }


def _phi3(keys: Metadata) -> dict[str, Any]:
    return {"sliding_window": int(keys.number("attention.sliding_window", 0))}


def _starcoder2(keys: Metadata) -> dict[str, Any]:
    return {"norm_epsilon": keys.number("attention.layer_norm_epsilon")}


def _gpt2(keys: Metadata) -> dict[str, Any]:
    return {
        "n_embd": keys.count("embedding_length"),
        "n_inner": keys.count("feed_forward_length"),
        "n_layer": keys.count("block_count"),
        "n_head": keys.count("attention.head_count"),
        "n_positions": keys.count("context_length"),
        "layer_norm_epsilon": keys.number("attention.layer_norm_epsilon"),
    }


class Architecture(NamedTuple):
    family: str  # a key of FAMILIES
    own_config: Callable[[Metadata], dict[str, Any]] = lambda _: {}
    has_rms_norm: bool = True
    # Whether each query and key head has its rows in rotated pairs, where transformers has its two halves.
    pairs_rows: bool = False


# By general.architecture.
ARCHITECTURES = {
    "llama": Architecture("llama", pairs_rows=True),  # Mistral too
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "gemma2": Architecture("gemma2", _gemma2),
    "phi3": Architecture("phi3", _phi3),
    "internlm2": Architecture("internlm2", pairs_rows=True),
    "starcoder2": Architecture("starcoder2", _starcoder2, has_rms_norm=False),
    "starcoder": Architecture("gpt_bigcode", _gpt2, has_rms_norm=False),
    "gpt2": Architecture("gpt2", _gpt2, has_rms_norm=False),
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
