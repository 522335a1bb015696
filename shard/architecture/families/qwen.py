"""Qwen2 and Qwen3."""

from dataclasses import replace

from shard.architecture.families.common import read_attention, read_mlp, read_model, read_windows, with_defaults
from shard.architecture.layers.attention import AttentionNames
from shard.architecture.spec import ModelSpec
from shard.checkpoint.config_json import ConfigJson

_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096}


def qwen2(config: ConfigJson) -> ModelSpec:
    config = with_defaults(config, **_DEFAULTS)
    attention = replace(read_attention(config), qkv_bias=True)
    return read_model(config, attention, read_mlp(config), windows=_windows(config))


def qwen3(config: ConfigJson) -> ModelSpec:
    config = with_defaults(config, **_DEFAULTS, head_dim=128)
    bias = config.flag("attention_bias", False)
    names = AttentionNames(query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")
    attention = replace(read_attention(config), qkv_bias=bias, output_bias=bias, names=names)
    return read_model(config, attention, read_mlp(config), windows=_windows(config))


def _windows(config: ConfigJson) -> list[int] | None:
    if not config.flag("use_sliding_window", False):
        return None
    return read_windows(config, lambda index: index >= config.number("max_window_layers", 28))
