"""The vision-language families. Each turns its config.json into a VisionSpec and the config of its decoder."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

from shard.architecture.vision.spec import VisionSpec
from shard.checkpoint.config_json import ConfigJson
from shard.checkpoint.errors import CheckpointError

_ACTIVATIONS = {name: name for name in ("gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu", "relu", "silu")}
_NORM_TYPES = {"rms_norm": "rms_norm", "layer_norm": "layer_norm"}
# transformers leaves a default out of a nested config.
_LLAMA_DEFAULTS = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}


class _Defaults(NamedTuple):
    """What a family assumes where its vision_config is silent."""

    hidden_size: int
    mlp_size: int
    heads: int
    image_size: int
    patch_size: int
    activation: str


_IDEFICS = _Defaults(1152, 3072, heads=16, image_size=224, patch_size=32, activation="gelu_pytorch_tanh")
_INTERNVL = _Defaults(1024, 4096, heads=16, image_size=448, patch_size=14, activation="gelu")
_INTERNVL_CHAT = _Defaults(3200, 12800, heads=25, image_size=224, patch_size=14, activation="gelu")
_XCOMPOSER = _Defaults(1024, 4096, heads=16, image_size=560, patch_size=14, activation="quick_gelu")


def _idefics(kind: Literal["idefics3", "smolvlm"], config: ConfigJson) -> tuple[VisionSpec, ConfigJson]:
    tower = config.section("vision_config")
    spec = VisionSpec(
        kind,
        **_read_common_fields(tower, _IDEFICS),
        layers=tower.count("num_hidden_layers", 12),
        block=config.count("scale_factor", 2),
        final_norm=True,
    )
    return spec, _text_config(config, _LLAMA_DEFAULTS, tied_by_default=False)


def _internvl(config: ConfigJson) -> tuple[VisionSpec, ConfigJson]:
    """InternVL as transformers saves it."""
    tower = config.section("vision_config")
    config.require("vision_feature_select_strategy", "default")
    config.require("projector_hidden_act", "gelu")
    takes_last_layer = config.get("vision_feature_layer", -1) == -1
    spec = VisionSpec(
        "internvl",
        **_read_common_fields(tower, _INTERNVL),
        layers=_layers_to_run(config, "vision_feature_layer", tower.count("num_hidden_layers", 24)),
        block=_block_side(config),
        rms_norm=tower.choice("norm_type", "layer_norm", _NORM_TYPES) == "rms_norm",
        qk_norm=tower.flag("use_qk_norm", False),
        qkv_bias=tower.flag("attention_bias", False),
        final_norm=not tower.flag("use_mean_pooling", True) and takes_last_layer,
    )
    return spec, _text_config(config, {"model_type": "qwen2"}, tied_by_default=True)


def _internvl_chat(config: ConfigJson) -> tuple[VisionSpec, ConfigJson]:
    """InternVL as its authors publish it."""
    tower = config.section("vision_config")
    text = config.section("llm_config")
    fields = _read_common_fields(tower, _INTERNVL_CHAT)
    fields["tile"] = config.count("force_image_size", fields["tile"])
    spec = VisionSpec(
        "internvl_chat",
        **fields,
        layers=_layers_to_run(config, "select_layer", tower.count("num_hidden_layers", 48)),
        block=_block_side(config),
        rms_norm=tower.choice("norm_type", "rms_norm", _NORM_TYPES) == "rms_norm",
        qk_norm=tower.flag("qk_normalization", True),
        qkv_bias=tower.flag("qkv_bias", False),
        by_columns=config.choice("ps_version", "v1", {"v1": "v1", "v2": "v2"}) == "v1",
    )
    architectures = text.get("architectures", ())
    class_name = str(next(iter(architectures), ""))
    model_type = class_name.removesuffix("ForCausalLM").lower()
    return spec, text.with_defaults({"model_type": model_type})


def _xcomposer(config: ConfigJson) -> tuple[VisionSpec, ConfigJson]:
    """The published config.json has no vision_config: those sizes stand in the model's code."""
    tower = config.with_defaults({"vision_config": {}}).section("vision_config")
    tower = tower.with_defaults({"layer_norm_eps": 1e-5})
    spec = VisionSpec(
        "xcomposer",
        **_read_common_fields(tower, _XCOMPOSER),
        layers=tower.count("num_hidden_layers", 24),
        block=2,
        adapter_rank=config.count("plora_rank", 256),
    )
    return spec, config


# By model_type. XComposer's is internlm2, so it is recognised by `architectures` instead.
VISION_FAMILIES: dict[str, Callable[[ConfigJson], tuple[VisionSpec, ConfigJson]]] = {
    "idefics3": partial(_idefics, "idefics3"),
    "smolvlm": partial(_idefics, "smolvlm"),
    "internvl": _internvl,
    "internvl_chat": _internvl_chat,
}


def read_vision(config: ConfigJson) -> tuple[VisionSpec | None, ConfigJson]:
    """The tower, if the model has one, and the config of the decoder."""
    if config.get("architectures") == ["InternLMXComposer2ForCausalLM"]:
        spec, text_config = _xcomposer(config)
    elif read := VISION_FAMILIES.get(config.get("model_type")):
        spec, text_config = read(config)
    else:
        return None, config
    heads_divide_width = spec.hidden_size % spec.heads == 0
    blocks_divide_tile = spec.tokens_per_side > 0 and spec.patches_per_side % spec.block == 0
    if not heads_divide_width or not blocks_divide_tile:
        raise CheckpointError(
            f"config.json has a vision tower that does not divide: width {spec.hidden_size} into {spec.heads} heads, "
            f"{spec.patches_per_side} patches a side into blocks of {spec.block}"
        )
    return spec, text_config


def _read_common_fields(tower: ConfigJson, defaults: _Defaults) -> dict[str, Any]:
    """Those fields of VisionSpec that every family writes alike."""
    image_size = _side(tower, "image_size", defaults.image_size)
    return {
        "hidden_size": tower.count("hidden_size", defaults.hidden_size),
        "mlp_size": tower.count("intermediate_size", defaults.mlp_size),
        "heads": tower.count("num_attention_heads", defaults.heads),
        "image_size": image_size,
        "tile": image_size,
        "patch_size": _side(tower, "patch_size", defaults.patch_size),
        "activation": tower.choice("hidden_act", defaults.activation, _ACTIVATIONS),
        "norm_eps": tower.number("layer_norm_eps", 1e-6),
    }


def _side(config: ConfigJson, key: str, default: int) -> int:
    """Of a square, which is written as one number or as two equal ones."""
    given = config.get(key)
    if isinstance(given, list) and len(given) == 2 and given[0] == given[1]:
        config = ConfigJson({key: given[0]})
    return config.count(key, default)


def _layers_to_run(config: ConfigJson, key: str, layers: int) -> int:
    """The key is an index into the hidden states, of which the first is that of the embeddings."""
    index = int(config.number(key, -1))
    hidden_states = layers + 1
    if not -hidden_states <= index < hidden_states:
        raise CheckpointError(f"config.json has {key} = {index}, but the vision tower has {layers} layers")
    return index % hidden_states


def _block_side(config: ConfigJson) -> int:
    return round(1 / max(config.number("downsample_ratio", 0.5), 1e-6))


def _text_config(config: ConfigJson, defaults: Mapping[str, Any], *, tied_by_default: bool) -> ConfigJson:
    text = config.section("text_config").with_defaults(defaults)
    tied = config.flag("tie_word_embeddings", tied_by_default) or text.flag("tie_word_embeddings", False)
    return ConfigJson({**text.values, "tie_word_embeddings": tied})
