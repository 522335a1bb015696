"""Reads the keys that most families share with Llama. A family replaces what differs in the result."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from shard.architecture.layers.attention import AttentionSpec
from shard.architecture.layers.base import FeedForwardSpec, LayerNormNames, LayerSpec
from shard.architecture.layers.mlp import MlpSpec
from shard.architecture.layers.norm import NormSpec
from shard.architecture.rope import Rope, read_rope
from shard.architecture.spec import ModelSpec
from shard.checkpoint.config_json import ConfigJson
from shard.checkpoint.errors import CheckpointError

# From transformers' names to the kernels'.
ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
_LAYER_TYPES = ("full_attention", "sliding_attention")
_LLAMA_NORMS = LayerNormNames()
_LLAMA_DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6}


def with_defaults(config: ConfigJson, **defaults: Any) -> ConfigJson:
    """Fills in absent keys with the family's defaults, and else with Llama's. The other functions expect that."""
    return config.with_defaults(_LLAMA_DEFAULTS | defaults)


def read_attention(config: ConfigJson) -> AttentionSpec:
    head_dim = _read_head_dim(config)
    heads = config.count("num_attention_heads")
    return AttentionSpec(heads, config.count("num_key_value_heads", heads), head_dim, _read_rope(config))


def read_mlp(config: ConfigJson) -> MlpSpec:
    return MlpSpec(config.count("intermediate_size"), config.choice("hidden_act", "silu", ACTIVATIONS))


def read_window(config: ConfigJson) -> int:
    return config.count("sliding_window") if config.get("sliding_window") else 0


def read_windows(config: ConfigJson, slides_by_default: Callable[[int], bool]) -> list[int]:
    """Each layer's window, in a family where only some have one. The function decides if layer_types does not."""
    layers = config.count("num_hidden_layers")
    window = read_window(config)
    kinds = config.get("layer_types")
    if kinds is None:
        return [window if slides_by_default(index) else 0 for index in range(layers)]
    if not isinstance(kinds, list) or len(kinds) != layers or not all(kind in _LAYER_TYPES for kind in kinds):
        raise CheckpointError(f"config.json needs {layers} layer_types, each one of {', '.join(_LAYER_TYPES)}")
    return [window if kind == "sliding_attention" else 0 for kind in kinds]


def read_model(
    config: ConfigJson,
    attention: AttentionSpec,
    feed_forward: FeedForwardSpec,
    *,
    norms: LayerNormNames = _LLAMA_NORMS,
    windows: Sequence[int] | None = None,
) -> ModelSpec:
    """A model whose layers are all alike, but for `windows` if that is given."""
    if windows is None:
        windows = [attention.window] * config.count("num_hidden_layers")
    return ModelSpec(
        family=config.get("model_type"),
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        max_positions=_read_rope(config).max_positions,
        layers=tuple(LayerSpec(replace(attention, window=window), feed_forward, norms) for window in windows),
        norm=NormSpec(config.number("rms_norm_eps")),
        tied=config.flag("tie_word_embeddings", False),
    )


def _read_head_dim(config: ConfigJson) -> int:
    return config.count("head_dim", config.count("hidden_size") // config.count("num_attention_heads"))


def _read_rope(config: ConfigJson) -> Rope:
    return read_rope(config, _read_head_dim(config), config.count("max_position_embeddings"))
