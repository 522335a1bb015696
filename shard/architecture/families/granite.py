"""Granite: a Llama with four multipliers, dense or with experts."""

from dataclasses import replace

from shard.architecture.families.common import read_activation, read_attention, read_mlp, read_model, with_defaults
from shard.architecture.layers.attention import AttentionSpec
from shard.architecture.layers.base import FeedForwardSpec
from shard.architecture.layers.mixture import MixtureNames, MixtureSpec, Routing
from shard.architecture.layers.mlp import MlpNames, MlpSpec
from shard.architecture.spec import ModelSpec
from shard.checkpoint.config_json import ConfigJson

_MIXTURE_NAMES = MixtureNames(router="block_sparse_moe.router", experts="block_sparse_moe.experts")
_SHARED_NAMES = MlpNames("shared_mlp.input_linear", "shared_mlp.input_linear", "shared_mlp.output_linear")


def granite(config: ConfigJson) -> ModelSpec:
    config = with_defaults(config)
    mlp = replace(read_mlp(config), bias=config.flag("mlp_bias", False))
    return _read_model(config, _read_attention(config), mlp)


def granitemoe(config: ConfigJson) -> ModelSpec:
    config = with_defaults(config)
    return _read_model(config, _read_attention(config), _read_mixture(config))


def granitemoehybrid(config: ConfigJson) -> ModelSpec:
    """Granite 4, if `has_mamba_layers` is false."""
    config = with_defaults(config, num_local_experts=8)
    attention = _read_attention(config)
    if config.get("position_embedding_type") != "rope":
        attention = replace(attention, rope=None)
    shared = MlpSpec(config.count("shared_intermediate_size", 1024), read_activation(config), names=_SHARED_NAMES)
    if not config.get("num_local_experts"):
        return _read_model(config, attention, shared)
    return _read_model(config, attention, replace(_read_mixture(config), shared=shared))


def has_mamba_layers(config: ConfigJson) -> bool:
    kinds = config.get("layer_types") or config.get("layers_block_type")
    return not isinstance(kinds, list) or any(kind not in ("attention", "full_attention") for kind in kinds)


def _read_attention(config: ConfigJson) -> AttentionSpec:
    bias = config.flag("attention_bias", False)
    scale = config.number("attention_multiplier", 1)
    return replace(read_attention(config), scale=scale, qkv_bias=bias, output_bias=bias)


def _read_mixture(config: ConfigJson) -> MixtureSpec:
    return MixtureSpec(
        experts=config.count("num_local_experts", 8),
        size=config.count("intermediate_size"),
        hidden_size=config.count("hidden_size"),
        activation=read_activation(config),
        routing=Routing(config.count("num_experts_per_tok", 2)),
        names=_MIXTURE_NAMES,
    )


def _read_model(config: ConfigJson, attention: AttentionSpec, feed_forward: FeedForwardSpec) -> ModelSpec:
    return replace(
        read_model(config, attention, feed_forward),
        embedding_scale=config.number("embedding_multiplier", 1),
        branch_scale=config.number("residual_multiplier", 1),
        logit_divisor=config.number("logits_scaling", 1),
    )
