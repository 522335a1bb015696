"""Gemma 2."""

from dataclasses import replace

from shard.architecture.families.common import ACTIVATIONS, read_attention, read_model, read_windows, with_defaults
from shard.architecture.layers.base import LayerNormNames
from shard.architecture.layers.mlp import MlpSpec
from shard.architecture.spec import ModelSpec
from shard.checkpoint.config_json import ConfigJson

_NORMS = LayerNormNames(
    after_mixer="post_attention_layernorm",
    before_feed_forward="pre_feedforward_layernorm",
    after_feed_forward="post_feedforward_layernorm",
)


def gemma2(config: ConfigJson) -> ModelSpec:
    config = with_defaults(
        config,
        max_position_embeddings=8192,
        head_dim=256,
        sliding_window=4096,
        tie_word_embeddings=True,
        attn_logit_softcapping=50.0,
        final_logit_softcapping=30.0,
    )
    bias = config.flag("attention_bias", False)
    attention = replace(
        read_attention(config),
        scale=config.count("query_pre_attn_scalar", 256) ** -0.5,
        softcap=config.number("attn_logit_softcapping", 0),
        qkv_bias=bias,
        output_bias=bias,
    )
    activation = config.choice("hidden_activation", "gelu_pytorch_tanh", ACTIVATIONS)
    mlp = MlpSpec(config.count("intermediate_size"), activation)
    windows = read_windows(config, lambda index: index % 2 == 0)
    spec = read_model(config, attention, mlp, norms=_NORMS, windows=windows)
    return replace(
        spec,
        norm=replace(spec.norm, weight_offset=1.0),
        embedding_scale=spec.hidden_size**0.5,
        logit_softcap=config.number("final_logit_softcapping", 0),
        float16_safe=False,
    )
