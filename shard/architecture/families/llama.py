"""Llama, and the families that differ from it in little more than names, biases and windows."""

from dataclasses import replace

from shard.architecture.families.common import (
    read_attention,
    read_mlp,
    read_model,
    read_window,
    read_windows,
    with_defaults,
)
from shard.architecture.layers.attention import AttentionNames, QueryScaling
from shard.architecture.layers.base import LayerNormNames
from shard.architecture.layers.mlp import MlpNames
from shard.architecture.layers.norm import NormSpec
from shard.architecture.rope import rope_parameters
from shard.architecture.spec import ModelNames, ModelSpec
from shard.checkpoint.config_json import ConfigJson

_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def llama(config: ConfigJson) -> ModelSpec:
    config = with_defaults(config)
    bias = config.flag("attention_bias", False)
    attention = replace(read_attention(config), qkv_bias=bias, output_bias=bias)
    mlp = replace(read_mlp(config), bias=config.flag("mlp_bias", False))
    return read_model(config, attention, mlp)


def mistral(config: ConfigJson) -> ModelSpec:
    config = with_defaults(config, max_position_embeddings=131072, num_key_value_heads=8, sliding_window=4096)
    attention = read_attention(config)
    return read_model(config, attention, read_mlp(config), windows=read_windows(config, lambda _: True))


def ministral3(config: ConfigJson) -> ModelSpec:
    """Ministral 3 and Devstral 2."""
    config = with_defaults(
        config,
        max_position_embeddings=262144,
        rms_norm_eps=1e-5,
        num_key_value_heads=8,
        head_dim=128,
        rope_parameters=_MINISTRAL3_ROPE,
    )
    rope = rope_parameters(config, config.count("max_position_embeddings"))
    scaling = QueryScaling(rope.number("llama_4_scaling_beta", 0), rope.count("original_max_position_embeddings"))
    attention = replace(read_attention(config), window=read_window(config))
    return read_model(config, replace(attention, query_scaling=scaling if scaling.beta else None), read_mlp(config))


def phi3(config: ConfigJson) -> ModelSpec:
    config = with_defaults(config, max_position_embeddings=4096, rms_norm_eps=1e-5)
    names = AttentionNames(fused_qkv="self_attn.qkv_proj")
    attention = replace(read_attention(config), window=read_window(config), names=names)
    mlp = replace(read_mlp(config), names=MlpNames(gate="mlp.gate_up_proj", up="mlp.gate_up_proj"))
    return read_model(config, attention, mlp)


def starcoder2(config: ConfigJson) -> ModelSpec:
    config = with_defaults(
        config, max_position_embeddings=4096, hidden_act="gelu_pytorch_tanh", tie_word_embeddings=True
    )
    bias = config.flag("use_bias", True)
    attention = replace(read_attention(config), window=read_window(config), qkv_bias=bias, output_bias=bias)
    mlp = replace(read_mlp(config), bias=bias, names=MlpNames(gate="", up="mlp.c_fc", down="mlp.c_proj"))
    norm = NormSpec(config.number("norm_epsilon", 1e-5), centered=True)
    return replace(read_model(config, attention, mlp), norm=norm)


def internlm2(config: ConfigJson) -> ModelSpec:
    config = with_defaults(config)
    bias = config.flag("bias", True)
    attention_names = AttentionNames(fused_qkv="attention.wqkv", fused_order="by_kv_head", output="attention.wo")
    attention = replace(read_attention(config), qkv_bias=bias, output_bias=bias, names=attention_names)
    mlp_names = MlpNames(gate="feed_forward.w1", up="feed_forward.w3", down="feed_forward.w2")
    mlp = replace(read_mlp(config), names=mlp_names)
    norms = LayerNormNames(before_mixer="attention_norm", before_feed_forward="ffn_norm")
    names = ModelNames(embedding="model.tok_embeddings", head="output")
    return replace(read_model(config, attention, mlp, norms=norms), names=names)
