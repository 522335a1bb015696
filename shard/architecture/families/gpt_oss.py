"""gpt-oss."""

from dataclasses import replace

from shard.architecture.families.common import read_attention, read_model, read_windows, with_defaults
from shard.architecture.layers.attention import AttentionNames
from shard.architecture.layers.mixture import MixtureNames, MixtureSpec, Routing
from shard.architecture.spec import ModelSpec
from shard.checkpoint.config_json import ConfigJson
from shard.checkpoint.errors import CheckpointError

_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_ACTIVATION_CONSTANTS = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}  # as the kernels have them


def gpt_oss(config: ConfigJson) -> ModelSpec:
    config = with_defaults(
        config,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        head_dim=64,
        num_key_value_heads=8,
        sliding_window=128,
        rope_theta=150000.0,
        rope_parameters=_ROPE,
    )
    for key, value in _ACTIVATION_CONSTANTS.items():
        if config.number(key, value) != value:
            raise CheckpointError(f"config.json has {key} = {config.get(key)}, but only {value} is supported")
    bias = config.flag("attention_bias", True)
    names = AttentionNames(sinks="self_attn.sinks")
    attention = replace(read_attention(config), qkv_bias=bias, output_bias=bias, names=names)
    mixture = MixtureSpec(
        experts=config.count("num_local_experts", config.get("num_experts", 128)),
        size=config.count("intermediate_size"),
        hidden_size=config.count("hidden_size"),
        activation="clamped_swiglu",
        routing=Routing(config.count("num_experts_per_tok", 4), bias=True),
        bias=True,
        interleaved=True,
        names=MixtureNames(router="mlp.router"),
    )
    spec = read_model(config, attention, mixture, windows=read_windows(config, lambda index: index % 2 == 0))
    return replace(spec, float16_safe=False)
