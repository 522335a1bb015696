"""The model families: each turns its config.json into a ModelSpec. Defaults are those of transformers."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.rope import read_rope
from shard.checkpoint.settings import Settings
from shard.checkpoint.spec import ModelSpec, Names

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def _llama_like(config: Settings, *, eps: float = 1e-6, positions: int = 2048, head_dim: int = 0) -> ModelSpec:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_dim = config.count("head_dim", head_dim or hidden // heads)
    positions = config.count("max_position_embeddings", positions)
    return ModelSpec(
        family=config.get("model_type"),
        names=Names(),
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        mlp_size=config.count("intermediate_size"),
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        head_dim=head_dim,
        max_positions=positions,
        windows=(0,) * config.count("num_hidden_layers"),
        rope=read_rope(config, head_dim, positions),
        activation=config.choice("hidden_act", "silu", _ACTIVATIONS),
        norm_eps=config.number("rms_norm_eps", eps),
        tied=config.flag("tie_word_embeddings", False),
    )


def _llama(config: Settings) -> ModelSpec:
    bias = config.flag("attention_bias", False)
    return replace(_llama_like(config), qkv_bias=bias, output_bias=bias, mlp_bias=config.flag("mlp_bias", False))


FAMILIES: dict[str, Callable[[Settings], ModelSpec]] = {"llama": _llama}


def read_spec(values: Mapping[str, Any]) -> ModelSpec:
    kind = values.get("model_type")
    if quantization := values.get("quantization_config"):
        method = (
            quantization.get("quant_method", "an unknown method") if isinstance(quantization, dict) else quantization
        )
        raise CheckpointError(
            f"this checkpoint is quantised with {method}, which is not supported; serve the original weights"
        )
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise CheckpointError(f"model_type {kind!r} in config.json is not supported; these are: {', '.join(FAMILIES)}")
    spec = FAMILIES[kind](Settings(values))
    if spec.heads % spec.kv_heads:
        raise CheckpointError(f"config.json has {spec.heads} heads, which {spec.kv_heads} KV heads do not divide")
    return spec
