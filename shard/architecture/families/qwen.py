"""Qwen2 to Qwen3.5, dense and with experts, and the language models of their vision families."""

from dataclasses import replace

from shard.architecture.families.common import (
    HEAD_NORMS,
    model_of,
    read_activation,
    read_attention,
    read_layer_kinds,
    read_mlp,
    read_model,
    read_window,
    read_windows,
    with_defaults,
)
from shard.architecture.layers.attention import AttentionSpec
from shard.architecture.layers.base import FeedForwardSpec, LayerSpec
from shard.architecture.layers.delta_net import DeltaNetSpec
from shard.architecture.layers.mixture import MixtureNames, MixtureSpec, Routing
from shard.architecture.layers.mlp import MlpNames, MlpSpec
from shard.architecture.rope import with_image_axes
from shard.architecture.spec import ModelNames, ModelSpec
from shard.checkpoint.config_json import ConfigJson
from shard.checkpoint.errors import CheckpointError

_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096}
_QWEN3_VL_DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 500000.0}
_QWEN3_VL_SECTIONS = [24, 20, 20]
_SHARED_NAMES = MlpNames("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj", "mlp.shared_expert.down_proj")


def qwen2(config: ConfigJson) -> ModelSpec:
    config = with_defaults(config, **_DEFAULTS)
    attention = replace(read_attention(config), qkv_bias=True)
    return read_model(config, attention, read_mlp(config), windows=_windows(config))


def qwen2_5_vl(config: ConfigJson) -> ModelSpec:
    config = with_defaults(config, **_DEFAULTS, rms_norm_eps=1e-5, rope_theta=1e6, max_window_layers=80)
    attention = _for_images(replace(read_attention(config), qkv_bias=True), config, [16, 24, 24], interleaved=False)
    return read_model(config, attention, read_mlp(config), windows=_windows(config))


def qwen3(config: ConfigJson) -> ModelSpec:
    config = with_defaults(config, **_DEFAULTS, head_dim=128)
    return read_model(config, _read_qwen3_attention(config), read_mlp(config), windows=_windows(config))


def qwen3_vl(config: ConfigJson) -> ModelSpec:
    config = with_defaults(config, **_QWEN3_VL_DEFAULTS, head_dim=128)
    return read_model(config, _for_images(_read_qwen3_attention(config), config, _QWEN3_VL_SECTIONS), read_mlp(config))


def qwen3_moe(config: ConfigJson) -> ModelSpec:
    config = with_defaults(config, **_DEFAULTS, num_key_value_heads=4)
    window = read_window(config) if config.flag("use_sliding_window", False) else 0
    attention = replace(_read_qwen3_attention(config), window=window)
    return _with_experts(config, attention, renormalizes=config.flag("norm_topk_prob", False))


def qwen3_vl_moe(config: ConfigJson) -> ModelSpec:
    config = with_defaults(config, **_QWEN3_VL_DEFAULTS, num_experts_per_tok=4)
    attention = _for_images(_read_qwen3_attention(config), config, _QWEN3_VL_SECTIONS)
    return _with_experts(config, attention, renormalizes=True)


def qwen3_5(config: ConfigJson) -> ModelSpec:
    config = with_defaults(config, **_DEFAULTS, num_key_value_heads=4)
    return _read_hybrid(config, read_mlp(config))


def qwen3_5_moe(config: ConfigJson) -> ModelSpec:
    config = with_defaults(config, **_DEFAULTS, num_key_value_heads=2)
    shared = MlpSpec(config.count("shared_expert_intermediate_size", 512), read_activation(config), names=_SHARED_NAMES)
    names = MixtureNames(shared_gate="mlp.shared_expert_gate")
    return _read_hybrid(config, replace(_read_mixture(config, renormalizes=True), shared=shared, names=names))


def _windows(config: ConfigJson) -> list[int] | None:
    if not config.flag("use_sliding_window", False):
        return None
    return read_windows(config, lambda index: index >= config.number("max_window_layers", 28))


def _read_qwen3_attention(config: ConfigJson) -> AttentionSpec:
    bias = config.flag("attention_bias", False)
    return replace(read_attention(config), qkv_bias=bias, output_bias=bias, names=HEAD_NORMS)


def _for_images(
    attention: AttentionSpec, config: ConfigJson, sections: list[int], *, interleaved: bool = True
) -> AttentionSpec:
    """For text alone, the three axes are the same."""
    if not attention.rope or not config.get("has_images"):
        return attention
    return replace(attention, rope=with_image_axes(attention.rope, config, sections, interleaved=interleaved))


def _read_mixture(config: ConfigJson, *, renormalizes: bool) -> MixtureSpec:
    return MixtureSpec(
        experts=config.count("num_experts", config.get("num_local_experts")),  # transformers 5 saves the second
        size=config.count("moe_intermediate_size"),
        hidden_size=config.count("hidden_size"),
        activation=read_activation(config),
        routing=Routing(config.count("num_experts_per_tok", 8), renormalizes=renormalizes),
    )


def _with_experts(config: ConfigJson, attention: AttentionSpec, *, renormalizes: bool) -> ModelSpec:
    mixture = _read_mixture(config, renormalizes=renormalizes)
    dense_layers = config.get("mlp_only_layers", [])
    if not isinstance(dense_layers, list):
        raise CheckpointError(f"config.json has mlp_only_layers = {dense_layers}, which should be a list")
    interval = config.count("decoder_sparse_step", 1)
    layers = []
    for index in range(config.count("num_hidden_layers")):
        is_dense = index in dense_layers or (index + 1) % interval > 0
        layers.append(LayerSpec(attention, read_mlp(config) if is_dense else mixture))
    return model_of(config, layers)


def _read_hybrid(config: ConfigJson, feed_forward: FeedForwardSpec) -> ModelSpec:
    """Qwen3.5, in which most layers are recurrent."""
    config = config.with_defaults({"head_dim": 256, "partial_rotary_factor": 0.25})
    config.choice("hidden_act", "silu", {"silu": "silu", "swish": "silu"})  # the convolution's too
    attention = replace(_read_qwen3_attention(config), has_output_gate=True)
    delta_net = DeltaNetSpec(
        key_heads=config.count("linear_num_key_heads", 16),
        value_heads=config.count("linear_num_value_heads", 32),
        key_dim=config.count("linear_key_head_dim", 128),
        value_dim=config.count("linear_value_head_dim", 128),
        taps=config.count("linear_conv_kernel_dim", 4),
    )
    mixers = {"full_attention": _for_images(attention, config, [11, 11, 10]), "linear_attention": delta_net}
    interval = config.count("full_attention_interval", 4)
    choices = ("full_attention", "linear_attention")
    kinds = read_layer_kinds(config, "layer_types", choices, lambda index: (index + 1) % interval > 0)
    spec = model_of(config, [LayerSpec(mixers[kind], feed_forward) for kind in kinds])
    return replace(spec, norm=replace(spec.norm, weight_offset=1.0), names=ModelNames(unused=("mtp.",)))
