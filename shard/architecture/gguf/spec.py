"""Makes a ModelSpec of a GGUF file's metadata, with the tensor names that GGUF has for every family."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from shard.architecture.families import FAMILIES
from shard.architecture.gguf.families import Architecture, require_family
from shard.architecture.layers.attention import AttentionNames, AttentionSpec
from shard.architecture.layers.base import LayerNormNames, LayerSpec
from shard.architecture.layers.mlp import MlpNames, MlpSpec
from shard.architecture.rope import Rope
from shard.architecture.spec import ModelNames, ModelSpec
from shard.checkpoint.config_json import ConfigJson
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.gguf.header import Header, Metadata

# Tensors with a divisor for each RoPE frequency: Llama 3's, and Phi-3's for short and for long contexts.
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")

_NAMES = ModelNames(embedding="token_embd", layer="blk.{}.", final_norm="output_norm", head="output")


def read_architecture(metadata: Metadata) -> tuple[Architecture, Metadata]:
    """With the keys that describe the model. Raises if no family computes it."""
    path = metadata.path
    if metadata.get("general.type") == "adapter":
        raise CheckpointError(f"{path} holds only an adapter (LoRA); merge it into its base model and serve the result")
    if metadata.get("general.type") == "imatrix":
        raise CheckpointError(f"{path} is an importance matrix (imatrix), and no model; give the model's file")
    name = metadata.text("general.architecture")
    keys = metadata.under(name)
    if experts := keys.get("expert_count"):
        raise CheckpointError(f"{path} is a mixture of {experts} experts, which does not load from GGUF files")
    architecture = require_family(path, name)
    if not keys.flag("attention.causal", True) or keys.get("pooling_type"):
        raise CheckpointError(f"{path} is a model for embedding or ranking, and only models that write text are served")
    return architecture, keys


def read_gguf_spec(header: Header, rope_divisors: Mapping[str, Sequence[float]]) -> ModelSpec:
    """`rope_divisors` has the values of those ROPE_TENSORS that are in the files."""
    architecture, keys = read_architecture(header.metadata)
    config = _common_config(header, keys, architecture) | architecture.own_config(keys)
    try:
        spec = FAMILIES[architecture.family](ConfigJson(config))
    except CheckpointError as error:
        raise CheckpointError(str(error).replace("config.json", str(keys.path))) from None

    layers = []
    for index, layer in enumerate(spec.layers):
        prefix = _NAMES.layer.format(index)
        stored = {name.removeprefix(prefix) for name in header.tensors if name.startswith(prefix)}
        layers.append(_as_stored(layer, stored, keys, rope_divisors))
    is_short = ROPE_TENSORS[1] in rope_divisors  # Its long factors would void all that is cached.
    return replace(
        spec,
        layers=tuple(layers),
        max_positions=keys.count("rope.scaling.original_context_length") if is_short else spec.max_positions,
        names=replace(_NAMES, positions="position_embd" if spec.names.positions else ""),
        norm=replace(spec.norm, weight_offset=0.0),  # the converter has added it to the weights
    )


def _common_config(header: Header, keys: Metadata, architecture: Architecture) -> dict[str, Any]:
    """In the words of config.json, so that a family is written only once."""
    embedding = header.tensors.get(f"{_NAMES.embedding}.weight")
    if embedding is None or len(embedding.shape) != 2:
        raise CheckpointError(f"{keys.path} has no matrix {_NAMES.embedding}.weight, so it holds no whole model")
    layers = keys.count("block_count")
    if layers > len(header.tensors):
        raise CheckpointError(f"{keys.path} counts {layers:,} layers, but has only {len(header.tensors)} tensors")
    width = keys.count("embedding_length")
    heads = keys.count("attention.head_count")
    kv_heads = keys.count("attention.head_count_kv", heads)
    head_dim = keys.count("attention.key_length", width // heads)
    if heads % kv_heads:
        raise CheckpointError(f"{keys.path} has {heads} heads, which {kv_heads} KV heads do not divide")
    if keys.count("attention.value_length", head_dim) != head_dim:
        raise CheckpointError(f"{keys.path} has keys and values of different sizes, which is not supported")
    rotated = keys.count("rope.dimension_count", head_dim)
    if architecture.pairs_rows and rotated != head_dim:
        raise CheckpointError(
            f"{keys.path} rotates {rotated} of a head's {head_dim} dimensions; its family rotates all"
        )
    return {
        "model_type": architecture.family,
        "vocab_size": embedding.shape[0],
        "hidden_size": width,
        "intermediate_size": keys.count("feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": keys.count("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon", None if architecture.has_rms_norm else 0),
        "tie_word_embeddings": f"{_NAMES.head}.weight" not in header.tensors,
        "partial_rotary_factor": (rotated + 0.5) / head_dim,  # it is multiplied and then rounded down
        "rope_parameters": _rope_parameters(keys),
    }


def _rope_parameters(keys: Metadata) -> dict[str, Any]:
    scaling = keys.under("rope.scaling")
    kind = scaling.text("type", "linear")
    parameters: dict[str, Any] = {"rope_theta": keys.number("rope.freq_base", 10000.0)}
    factor = scaling.number("factor", keys.number("rope.scale_linear", 0))
    if kind in ("none", "longrope") or not factor:  # The factors of longrope are tensors.
        return parameters
    return parameters | {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": scaling.count("original_context_length", keys.count("context_length")),
        "beta_fast": scaling.number("yarn_beta_fast", 32),
        "beta_slow": scaling.number("yarn_beta_slow", 1),
    }


def _as_stored(
    layer: LayerSpec, stored: set[str], keys: Metadata, rope_divisors: Mapping[str, Sequence[float]]
) -> LayerSpec:
    """No key tells which matrices are fused, or have a bias. `stored` has the names of the layer's tensors."""
    attention = layer.mixer
    mlp = layer.feed_forward
    assert isinstance(attention, AttentionSpec) and isinstance(mlp, MlpSpec)
    attention_names = AttentionNames(
        query="attn_q",
        key="attn_k",
        value="attn_v",
        fused_qkv="attn_qkv" if attention.names.fused_qkv and "attn_qkv.weight" in stored else "",
        output="attn_output",
        query_norm="attn_q_norm" if attention.names.query_norm else "",
        key_norm="attn_k_norm" if attention.names.key_norm else "",
    )
    attention = replace(
        attention,
        names=attention_names,
        qkv_bias=f"{attention_names.fused_qkv or attention_names.query}.bias" in stored,
        output_bias="attn_output.bias" in stored,
        rope=_adjusted(attention.rope, keys, rope_divisors) if attention.rope else None,
    )
    gate = "ffn_up" if mlp.names.gate == mlp.names.up else "ffn_gate"
    mlp = replace(mlp, names=MlpNames(gate if mlp.gated else "", "ffn_up", "ffn_down"), bias="ffn_up.bias" in stored)
    norms = LayerNormNames(
        before_mixer="attn_norm",
        after_mixer="post_attention_norm" if layer.norms.after_mixer else "",
        before_feed_forward="ffn_norm",
        after_feed_forward="post_ffw_norm" if layer.norms.after_feed_forward else "",
    )
    return LayerSpec(attention, mlp, norms)


def _adjusted(rope: Rope, keys: Metadata, rope_divisors: Mapping[str, Sequence[float]]) -> Rope:
    rope = replace(rope, magnitude=rope.magnitude * keys.number("rope.scaling.attn_factor", 1))
    name = next((name for name in ROPE_TENSORS[:2] if name in rope_divisors), None)
    if name is None:
        return rope
    divisors = rope_divisors[name]
    if len(divisors) != len(rope.frequencies) or not all(divisor > 0 for divisor in divisors):
        raise CheckpointError(f"{keys.path} needs {len(rope.frequencies)} positive numbers in {name}")
    pairs = zip(rope.frequencies, divisors, strict=True)
    return replace(rope, frequencies=tuple(frequency / divisor for frequency, divisor in pairs))
