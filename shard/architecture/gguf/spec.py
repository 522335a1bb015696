"""Makes a ModelSpec of a GGUF file's metadata, with the tensor names that GGUF has for every family."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from shard.architecture.families import FAMILIES
from shard.architecture.gguf import configs
from shard.architecture.gguf.families import Architecture, require_family
from shard.architecture.gguf.parts import LAYER_INPUTS_NAMES, as_stored
from shard.architecture.gguf.source import MODEL_NAMES, ROPE_DIVISORS, SHORT_ROPE_DIVISORS, Source
from shard.architecture.layers.attention import AttentionSpec
from shard.architecture.layers.base import LayerSpec
from shard.architecture.layers.latent_attention import LatentAttentionSpec
from shard.architecture.spec import ModelSpec
from shard.checkpoint.config_json import ConfigJson
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.gguf.header import Header, Metadata

_POOLING_BY_A_CLASSIFIER = 4


def read_architecture(metadata: Metadata) -> tuple[Architecture, Metadata]:
    """With the keys that describe the model. Raises if no family computes it."""
    path = metadata.path
    if metadata.get("general.type") == "adapter":
        raise CheckpointError(f"{path} holds only an adapter (LoRA); merge it into its base model and serve the result")
    if metadata.get("general.type") == "imatrix":
        raise CheckpointError(f"{path} is an importance matrix (imatrix), and no model; give the model's file")
    name = metadata.text("general.architecture")
    keys = metadata.under(name)
    architecture = require_family(path, name)
    if not keys.flag("attention.causal", True) or keys.get("pooling_type") == _POOLING_BY_A_CLASSIFIER:
        raise CheckpointError(f"{path} is an encoder or a classifier; serve such a model from its safetensors")
    return architecture, keys


def read_gguf_spec(header: Header, rope_divisors: Mapping[str, Sequence[float]]) -> ModelSpec:
    """`rope_divisors` has the values of those ROPE_TENSORS that are in the files."""
    architecture, keys = read_architecture(header.metadata)
    source = Source(keys, header.tensors, rope_divisors)
    spec = _read_family(source, architecture)
    _check_heads(spec, source, architecture)

    layers = [as_stored(layer, partial(source.has, index)) for index, layer in enumerate(spec.layers)]
    if not architecture.varies_by_layer:
        layers = [_with_stored_rope(layer, source) for layer in layers]
    is_short = SHORT_ROPE_DIVISORS in rope_divisors  # Its long factors would void all that is cached.
    return replace(
        spec,
        layers=tuple(layers),
        max_positions=keys.count("rope.scaling.original_context_length") if is_short else spec.max_positions,
        names=replace(MODEL_NAMES, positions=spec.names.positions and "position_embd", unused=_unused(layers, source)),
        norm=replace(spec.norm, weight_offset=0.0),  # the converter has added it to the weights
        layer_inputs=spec.layer_inputs and replace(spec.layer_inputs, names=LAYER_INPUTS_NAMES),
    )


def _read_family(source: Source, architecture: Architecture) -> ModelSpec:
    eps = source.keys.number("attention.layer_norm_rms_epsilon", None if architecture.has_rms_norm else 0)
    config = configs.common(source, varies_by_layer=architecture.varies_by_layer)
    config |= {"model_type": architecture.family, "rms_norm_eps": eps} | architecture.own_config(source)
    try:
        spec = FAMILIES[config.get("computed_as", architecture.family)](ConfigJson(config))
        for part in spec.parts:
            part.check()
    except CheckpointError as error:
        raise CheckpointError(str(error).replace("config.json", str(source.keys.path))) from None
    return spec


def _check_heads(spec: ModelSpec, source: Source, architecture: Architecture) -> None:
    head_dim = source.head_dim
    if spec.attentions and source.keys.count("attention.value_length", head_dim) != head_dim:
        raise source.error("has keys and values of different sizes, which is not supported")
    rotated = source.keys.count("rope.dimension_count", head_dim)
    if architecture.pairs_rows and rotated != head_dim:
        raise source.error(f"rotates {rotated} of a head's {head_dim} dimensions; its family rotates all")


def _unused(layers: Sequence[LayerSpec], source: Source) -> tuple[str, ...]:
    """The blocks for predicting several tokens at once, and the keys and values of layers that share a cache."""
    unused = [MODEL_NAMES.layer.format(index) for index in range(len(layers), source.keys.count("block_count"))]
    for index, layer in enumerate(layers):
        if isinstance(layer.mixer, AttentionSpec) and layer.mixer.reads_layer is not None:
            unused += [MODEL_NAMES.layer.format(index) + start for start in ("attn_k", "attn_v")]
    return tuple(unused)


def _with_stored_rope(layer: LayerSpec, source: Source) -> LayerSpec:
    """Applies what the files say of RoPE beyond any config.json."""
    mixer = layer.mixer
    if not isinstance(mixer, AttentionSpec | LatentAttentionSpec) or mixer.rope is None:
        return layer
    rope = replace(mixer.rope, magnitude=mixer.rope.magnitude * source.keys.number("rope.scaling.attn_factor", 1))
    name = ROPE_DIVISORS if ROPE_DIVISORS in source.rope_divisors else SHORT_ROPE_DIVISORS
    if name in source.rope_divisors:
        divisors = source.rope_divisors[name]
        if len(divisors) != len(rope.frequencies) or not all(divisor > 0 for divisor in divisors):
            raise source.error(f"needs {len(rope.frequencies)} positive numbers in {name}")
        pairs = zip(rope.frequencies, divisors, strict=True)
        rope = replace(rope, frequencies=tuple(frequency / divisor for frequency, divisor in pairs))
    return replace(layer, mixer=replace(mixer, rope=rope))
