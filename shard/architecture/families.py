"""The model families: each turns its config.json into a ModelSpec. Defaults are those of transformers."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from shard.architecture.rope import read_rope
from shard.architecture.spec import ModelSpec, Names
from shard.architecture.vision_families import TOWERS, read_tower
from shard.checkpoint.config_json import ConfigJson
from shard.checkpoint.errors import CheckpointError

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
_LAYER_TYPES = ("full_attention", "sliding_attention")
_GPT2_NAMES = Names(
    embedding="transformer.wte",
    positions="transformer.wpe",
    final_norm="transformer.ln_f",
    layer="transformer.h.{}.",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    output="attn.c_proj",
    mlp_norm="ln_2",
    up=("mlp.c_fc",),
    down="mlp.c_proj",
)


def _llama_like(config: ConfigJson, **defaults: Any) -> ModelSpec:
    config = config.with_defaults({"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, **defaults})
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_dim = config.count("head_dim", hidden // heads)
    rope = read_rope(config, head_dim, config.count("max_position_embeddings"))
    return ModelSpec(
        family=config.get("model_type"),
        names=Names(),
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        mlp_size=config.count("intermediate_size"),
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        head_dim=head_dim,
        max_positions=rope.max_positions,
        windows=(0,) * config.count("num_hidden_layers"),
        rope=rope,
        activation=config.choice("hidden_act", "silu", _ACTIVATIONS),
        norm_eps=config.number("rms_norm_eps"),
        tied=config.flag("tie_word_embeddings", False),
    )


def _gpt2_like(config: ConfigJson, names: Names, kv_heads: int | None = None) -> ModelSpec:
    hidden, heads = config.count("n_embd"), config.count("n_head")
    if config.flag("scale_attn_by_inverse_layer_idx", False):
        raise CheckpointError("config.json sets scale_attn_by_inverse_layer_idx, which is not supported")
    return ModelSpec(
        family=config.get("model_type"),
        names=names,
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        mlp_size=config.count("n_inner", 4 * hidden),
        heads=heads,
        kv_heads=kv_heads or heads,
        head_dim=hidden // heads,
        max_positions=config.count("n_positions", 1024),
        windows=(0,) * config.count("n_layer"),
        rope=None,
        activation=config.choice("activation_function", "gelu_new", _ACTIVATIONS),
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        tied=config.flag("tie_word_embeddings", True),
        gated=False,
        layer_norm=True,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        attention_scale=None if config.flag("scale_attn_weights", True) else 1.0,
    )


def _windows(config: ConfigJson, default: int | None, slides: Callable[[int], bool] | None = None) -> tuple[int, ...]:
    """`slides` gives the layers that have the window in a family that mixes them, unless layer_types does."""
    config, layers = config.with_defaults({"sliding_window": default}), config.count("num_hidden_layers")
    window = config.count("sliding_window") if config.get("sliding_window") else 0
    if slides is None or (kinds := config.get("layer_types")) is None:
        return tuple(window if slides is None or slides(layer) else 0 for layer in range(layers))
    if not isinstance(kinds, list) or len(kinds) != layers or not all(kind in _LAYER_TYPES for kind in kinds):
        raise CheckpointError(f"config.json needs {layers} layer_types, each one of {', '.join(_LAYER_TYPES)}")
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)


def _llama(config: ConfigJson) -> ModelSpec:
    bias = config.flag("attention_bias", False)
    return replace(_llama_like(config), qkv_bias=bias, output_bias=bias, mlp_bias=config.flag("mlp_bias", False))


def _mistral(config: ConfigJson) -> ModelSpec:
    spec = _llama_like(config, max_position_embeddings=131072, num_key_value_heads=8)
    return replace(spec, windows=_windows(config, 4096, lambda _: True))


def _qwen2(config: ConfigJson, **defaults: Any) -> ModelSpec:
    spec = replace(_llama_like(config, max_position_embeddings=32768, **defaults), qkv_bias=True)
    if not config.flag("use_sliding_window", False):
        return spec
    return replace(spec, windows=_windows(config, 4096, lambda layer: layer >= config.number("max_window_layers", 28)))


def _qwen3(config: ConfigJson) -> ModelSpec:
    names, bias = (
        Names(query_norm="self_attn.q_norm", key_norm="self_attn.k_norm"),
        config.flag("attention_bias", False),
    )
    return replace(_qwen2(config, head_dim=128), names=names, qkv_bias=bias, output_bias=bias)


def _gemma2(config: ConfigJson) -> ModelSpec:
    caps = config.with_defaults({"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0})
    spec = _llama_like(config, max_position_embeddings=8192, head_dim=256, tie_word_embeddings=True)
    return replace(
        spec,
        names=Names(
            attention_post_norm="post_attention_layernorm",
            mlp_norm="pre_feedforward_layernorm",
            mlp_post_norm="post_feedforward_layernorm",
        ),
        windows=_windows(config, 4096, lambda layer: layer % 2 == 0),
        activation=config.choice("hidden_activation", "gelu_pytorch_tanh", _ACTIVATIONS),
        norm_offset=1.0,
        qkv_bias=config.flag("attention_bias", False),
        output_bias=config.flag("attention_bias", False),
        embedding_scale=spec.hidden_size**0.5,
        attention_scale=config.count("query_pre_attn_scalar", 256) ** -0.5,
        attention_softcap=caps.number("attn_logit_softcapping", 0),
        logit_softcap=caps.number("final_logit_softcapping", 0),
        float16_safe=False,
    )


def _phi3(config: ConfigJson) -> ModelSpec:
    spec = _llama_like(config, max_position_embeddings=4096, rms_norm_eps=1e-5)
    names = Names(qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",))
    return replace(spec, names=names, windows=_windows(config, None))


def _starcoder2(config: ConfigJson) -> ModelSpec:
    bias = config.flag("use_bias", True)
    return replace(
        _llama_like(config, max_position_embeddings=4096, hidden_act="gelu_pytorch_tanh", tie_word_embeddings=True),
        names=Names(up=("mlp.c_fc",), down="mlp.c_proj"),
        windows=_windows(config, None),
        norm_eps=config.number("norm_epsilon", 1e-5),
        gated=False,
        layer_norm=True,
        qkv_bias=bias,
        output_bias=bias,
        mlp_bias=bias,
    )


def _internlm2(config: ConfigJson) -> ModelSpec:
    names = Names(
        embedding="model.tok_embeddings",
        head="output",
        attention_norm="attention_norm",
        qkv=("attention.wqkv",),
        fused_order="by_kv_head",
        output="attention.wo",
        mlp_norm="ffn_norm",
        up=("feed_forward.w1", "feed_forward.w3"),
        down="feed_forward.w2",
    )
    bias = config.flag("bias", True)
    return replace(_llama_like(config), names=names, qkv_bias=bias, output_bias=bias)


def _gpt2(config: ConfigJson) -> ModelSpec:
    return _gpt2_like(config, replace(_GPT2_NAMES, transposed=True))


def _gpt_bigcode(config: ConfigJson) -> ModelSpec:
    names = replace(_GPT2_NAMES, fused_order="by_kv_head")
    return _gpt2_like(config, names, kv_heads=1 if config.flag("multi_query", True) else None)


def _codeshell(config: ConfigJson) -> ModelSpec:
    groups = config.count("num_query_groups", 1) if config.flag("group_query_attention", True) else None
    spec = _gpt2_like(config, _GPT2_NAMES, groups)
    if config.choice("position_embedding_type", "rope", {"rope": "rope", "learned_absolute": "table"}) == "table":
        return spec
    rope = read_rope(config, spec.head_dim, spec.max_positions)
    return replace(spec, names=replace(spec.names, positions=""), rope=rope)


FAMILIES: dict[str, Callable[[ConfigJson], ModelSpec]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "gemma2": _gemma2,
    "phi3": _phi3,
    "starcoder2": _starcoder2,
    "internlm2": _internlm2,
    "gpt2": _gpt2,
    "gpt_bigcode": _gpt_bigcode,
    "kclgpt": _codeshell,
    "codeshell": _codeshell,
}


def is_native(values: Mapping[str, Any]) -> bool:
    """Whether the one decoder runs this model. Raises for one that nothing here could."""
    if quantization := values.get("quantization_config"):
        method = quantization.get("quant_method", "some method") if isinstance(quantization, dict) else quantization
        raise CheckpointError(
            f"this checkpoint is quantised with {method}, which is not supported; serve the original weights"
        )
    if not isinstance(values.get("model_type"), str):
        raise CheckpointError("config.json has no model_type, so it was not written by transformers")
    return values["model_type"] in (*FAMILIES, *TOWERS)


def read_spec(values: Mapping[str, Any]) -> ModelSpec:
    vision, text = read_tower(ConfigJson(values))
    family = text.choice("model_type", "", {name: name for name in FAMILIES})
    spec = replace(FAMILIES[family](text), family=vision.kind if vision else family, vision=vision)
    if spec.heads % spec.kv_heads:
        raise CheckpointError(f"config.json has {spec.heads} heads, which {spec.kv_heads} KV heads do not divide")
    return spec
