"""Reads the keys that most families share with Llama. A family replaces what differs in the result."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from shard.architecture.layers.attention import AttentionNames, AttentionSpec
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
HEAD_NORMS = AttentionNames(query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")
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


def read_activation(config: ConfigJson) -> str:
    return config.choice("hidden_act", "silu", ACTIVATIONS)


def read_mlp(config: ConfigJson) -> MlpSpec:
    return MlpSpec(config.count("intermediate_size"), read_activation(config))


def read_window(config: ConfigJson) -> int:
    return config.count("sliding_window") if config.get("sliding_window") else 0


def read_windows(config: ConfigJson, slides_by_default: Callable[[int], bool]) -> list[int]:
    """Each layer's window, in a family where only some have one. The function decides if layer_types does not."""
    window = read_window(config)
    return [window if slides else 0 for slides in read_sliding(config, slides_by_default)]


def read_sliding(config: ConfigJson, slides_by_default: Callable[[int], bool]) -> list[bool]:
    kinds = read_layer_kinds(config, "layer_types", _LAYER_TYPES, slides_by_default)
    return [kind == "sliding_attention" for kind in kinds]


def read_layer_kinds(
    config: ConfigJson, key: str, choices: tuple[str, str], is_second_by_default: Callable[[int], bool]
) -> list[str]:
    """Each layer's choice of two. The function, of the layer's index, decides if config.json has no such list."""
    layers = config.count("num_hidden_layers")
    kinds = config.get(key)
    if kinds is None:
        first, second = choices
        return [second if is_second_by_default(index) else first for index in range(layers)]
    if not isinstance(kinds, list) or len(kinds) != layers or not all(kind in choices for kind in kinds):
        raise CheckpointError(f"config.json needs {layers} {key}, each one of {', '.join(choices)}")
    return kinds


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
    return model_of(config, [LayerSpec(replace(attention, window=window), feed_forward, norms) for window in windows])


def model_of(config: ConfigJson, layers: Sequence[LayerSpec]) -> ModelSpec:
    reaches = [layer.mixer.max_positions for layer in layers if layer.mixer.max_positions]
    return ModelSpec(
        family=config.get("model_type"),
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        max_positions=max(reaches, default=config.count("max_position_embeddings")),
        layers=tuple(layers),
        norm=NormSpec(config.number("rms_norm_eps")),
        tied=config.flag("tie_word_embeddings", False),
    )


def _read_head_dim(config: ConfigJson) -> int:
    return config.count("head_dim", config.count("hidden_size") // config.count("num_attention_heads"))


def _read_rope(config: ConfigJson) -> Rope:
    return read_rope(config, _read_head_dim(config), config.count("max_position_embeddings"))
