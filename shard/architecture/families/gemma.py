"""Gemma 2, 3 and 4."""

from dataclasses import replace

from shard.architecture.families.common import (
    ACTIVATIONS,
    HEAD_NORMS,
    model_of,
    read_attention,
    read_model,
    read_sliding,
    read_window,
    read_windows,
    with_defaults,
)
from shard.architecture.layers.attention import AttentionSpec
from shard.architecture.layers.base import LayerNormNames, LayerSpec
from shard.architecture.layers.layer_inputs import LayerInputsSpec
from shard.architecture.layers.mixture import MixtureNames, MixtureSpec, Routing, SideBySideSpec
from shard.architecture.layers.mlp import MlpSpec
from shard.architecture.spec import ModelNames, ModelSpec
from shard.checkpoint.config_json import ConfigJson
from shard.checkpoint.errors import CheckpointError

_NORMS = LayerNormNames(
    after_mixer="post_attention_layernorm",
    before_feed_forward="pre_feedforward_layernorm",
    after_feed_forward="post_feedforward_layernorm",
)
_DEFAULTS = {  # since Gemma 3
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_GEMMA4_DEFAULTS = _DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
_MIXTURE_NAMES = MixtureNames(router="router.proj", experts="experts", expert_scales="router.per_expert_scale")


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
    windows = read_windows(config, lambda index: index % 2 == 0)
    return _as_gemma(config, read_model(config, attention, _read_mlp(config), norms=_NORMS, windows=windows))


def gemma3(config: ConfigJson) -> ModelSpec:
    config = with_defaults(config, **_DEFAULTS)
    _refuse_encoder(config)
    period = config.count("sliding_window_pattern", 6)
    scale = config.count("query_pre_attn_scalar", 256) ** -0.5
    sees_ahead = config.flag("has_images", False)
    layers = []
    for slides in read_sliding(config, lambda index: (index + 1) % period > 0):
        attention = replace(_read_attention(config, slides=slides), scale=scale, sees_ahead=sees_ahead)
        layers.append(LayerSpec(attention, _read_mlp(config), _NORMS))
    return _as_gemma(config, model_of(config, layers))


def gemma4(config: ConfigJson) -> ModelSpec:
    config = with_defaults(config, **_GEMMA4_DEFAULTS)
    _refuse_encoder(config)
    sliding = read_sliding(config, lambda index: (index + 1) % 6 > 0)
    sliding = [*sliding[:-1], False]  # the last never slides
    own_caches = len(sliding) - int(config.number("num_kv_shared_layers", 0))
    layers = []
    unused = []  # some checkpoints keep the keys' and values' weights of the layers that share a cache
    for index, slides in enumerate(sliding):
        attention = _read_gemma4_attention(_of_layer(config, index, slides=slides), slides=slides)
        mlp = _read_mlp(config)
        if index >= own_caches:
            names = replace(attention.names, key="", value="", key_norm="")
            source = _last_layer_of_its_kind(sliding[: max(0, own_caches)], slides=slides)
            attention = replace(attention, names=names, normalizes_values=False, reads_layer=source)
            unused += [f"model.layers.{index}.self_attn.{letter}_" for letter in "kv"]
            if config.flag("use_double_wide_mlp", False):
                mlp = replace(mlp, size=2 * mlp.size)
        layer = LayerSpec(attention, mlp, _NORMS, scalar="layer_scalar")
        if config.flag("enable_moe_block", False):
            both = SideBySideSpec(mlp, _read_mixture(config))
            layer = replace(layer, feed_forward=both, norms=replace(_NORMS, before_feed_forward=""))
        layers.append(layer)
    spec = _as_gemma(config, model_of(config, layers), norm_offset=0.0)
    return replace(spec, layer_inputs=_read_layer_inputs(config), names=ModelNames(unused=tuple(unused)))


def gemma4_unified(config: ConfigJson) -> ModelSpec:
    defaults = {
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "use_bidirectional_attention": "vision",
        "hidden_size_per_layer_input": 0,
    }
    return gemma4(config.with_defaults(defaults))


def _as_gemma(config: ConfigJson, spec: ModelSpec, norm_offset: float = 1.0) -> ModelSpec:
    return replace(
        spec,
        norm=replace(spec.norm, weight_offset=norm_offset),
        embedding_scale=spec.hidden_size**0.5,
        logit_softcap=config.number("final_logit_softcapping", 0),
        float16_safe=False,
    )


def _refuse_encoder(config: ConfigJson) -> None:
    if config.get("use_bidirectional_attention") in (True, "all"):
        raise CheckpointError("config.json sets use_bidirectional_attention, so this is an encoder and cannot generate")


def _read_mlp(config: ConfigJson) -> MlpSpec:
    activation = config.choice("hidden_activation", "gelu_pytorch_tanh", ACTIVATIONS)
    return MlpSpec(config.count("intermediate_size"), activation)


def _read_attention(config: ConfigJson, *, slides: bool) -> AttentionSpec:
    """Each kind of layer has its own RoPE, which transformers 4 and 5 write in different ways."""
    by_kind = config.optional_section("rope_parameters")
    rope = {"rope_parameters": by_kind.get("sliding_attention" if slides else "full_attention", {})}
    if slides:
        rope |= {"rope_theta": config.number("rope_local_base_freq", 1e4), "rope_scaling": None}
    bias = config.flag("attention_bias", False)
    return replace(
        read_attention(ConfigJson({"rope_theta": 1e6, **config.values, **rope})),
        window=read_window(config) if slides else 0,
        qkv_bias=bias,
        output_bias=bias,
        names=HEAD_NORMS,
    )


def _of_layer(config: ConfigJson, index: int, *, slides: bool) -> ConfigJson:
    """The config with the sizes of this layer's heads."""
    if "per_layer_config" in config.values:
        by_layer = config.optional_section("per_layer_config")
        for key in by_layer.values:
            if key.isdigit() and int(key) == index:
                return ConfigJson({**config.values, **by_layer.section(key).values})
        return config
    if slides:
        return config
    sizes = {"head_dim": config.count("global_head_dim", 512)}
    if config.flag("attention_k_eq_v", False) and config.get("num_global_key_value_heads"):
        sizes["num_key_value_heads"] = config.count("num_global_key_value_heads")
    return ConfigJson({**config.values, **sizes})


def _read_gemma4_attention(config: ConfigJson, *, slides: bool) -> AttentionSpec:
    attention = _read_attention(config, slides=slides)
    if config.flag("attention_k_eq_v", False) and not slides:
        attention = replace(attention, names=replace(attention.names, value=""))
    sees_ahead = slides and config.flag("has_images", False) and config.get("use_bidirectional_attention") == "vision"
    return replace(attention, scale=1.0, normalizes_values=True, sees_ahead=sees_ahead)


def _last_layer_of_its_kind(sliding: list[bool], *, slides: bool) -> int:
    if slides not in sliding:
        raise CheckpointError("config.json has a num_kv_shared_layers that leaves one kind of layer without a cache")
    return max(index for index, each in enumerate(sliding) if each == slides)


def _read_mixture(config: ConfigJson) -> MixtureSpec:
    return MixtureSpec(
        experts=config.count("num_experts"),
        size=config.count("moe_intermediate_size", config.get("expert_intermediate_size")),
        hidden_size=config.count("hidden_size"),
        activation=_read_mlp(config).activation,
        routing=Routing(config.count("top_k_experts")),
        names=_MIXTURE_NAMES,
    )


def _read_layer_inputs(config: ConfigJson) -> LayerInputsSpec | None:
    if not config.get("hidden_size_per_layer_input"):
        return None
    vocab_size = config.count("vocab_size_per_layer_input", 262144)
    if vocab_size < config.count("vocab_size"):
        raise CheckpointError("config.json has a vocab_size_per_layer_input that is smaller than its vocab_size")
    size = config.count("hidden_size_per_layer_input")
    return LayerInputsSpec(size, vocab_size, _read_mlp(config).activation, int(config.number("pad_token_id", 0)))
