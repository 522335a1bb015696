"""The vision-language families: each turns its config.json into a VisionSpec and the settings of its decoder."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from shard.architecture.spec import VisionSpec
from shard.checkpoint.config_json import ConfigJson
from shard.checkpoint.errors import CheckpointError

_Reader = Callable[[ConfigJson], tuple[VisionSpec, ConfigJson]]
_ACTIVATIONS = {name: name for name in ("gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu", "relu", "silu")}
_IS_RMS = {"rms_norm": "yes", "layer_norm": ""}
# transformers leaves a default out of a nested config.
_LLAMA = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}


def _side(config: ConfigJson, key: str, default: int) -> int:
    given = config.get(key)
    is_square = isinstance(given, list) and len(given) == 2 and given[0] == given[1]
    return (ConfigJson({key: given[0]}) if is_square else config).count(key, default)


def _sizes(tower: ConfigJson, hidden: int, mlp: int, heads: int, image: int, patch: int, act: str) -> dict[str, Any]:
    return {
        "hidden_size": tower.count("hidden_size", hidden),
        "mlp_size": tower.count("intermediate_size", mlp),
        "heads": tower.count("num_attention_heads", heads),
        "image_size": _side(tower, "image_size", image),
        "tile": _side(tower, "image_size", image),
        "patch_size": _side(tower, "patch_size", patch),
        "activation": tower.choice("hidden_act", act, _ACTIVATIONS),
        "norm_eps": tower.number("layer_norm_eps", 1e-6),
    }


def _layers_up_to(config: ConfigJson, key: str, layers: int) -> int:
    """The key picks a hidden state, of which the first is that of the embeddings."""
    if not -layers - 1 <= (chosen := int(config.number(key, -1))) <= layers:
        raise CheckpointError(f"config.json has {key} = {chosen}, but the vision tower has {layers} layers")
    return chosen % (layers + 1)


def _block(config: ConfigJson) -> int:
    return round(1 / max(config.number("downsample_ratio", 0.5), 1e-6))


def _text(config: ConfigJson, defaults: Mapping[str, Any], *, tied: bool) -> ConfigJson:
    text = config.section("text_config").with_defaults(defaults)
    tied = config.flag("tie_word_embeddings", tied) or text.flag("tie_word_embeddings", False)
    return ConfigJson({**text.values, "tie_word_embeddings": tied})


def _idefics(kind: Literal["idefics3", "smolvlm"]) -> _Reader:
    def read(config: ConfigJson) -> tuple[VisionSpec, ConfigJson]:
        tower = config.section("vision_config")
        spec = VisionSpec(
            kind,
            **_sizes(tower, 1152, 3072, 16, 224, 32, "gelu_pytorch_tanh"),
            layers=tower.count("num_hidden_layers", 12),
            block=config.count("scale_factor", 2),
            final_norm=True,
        )
        return spec, _text(config, _LLAMA, tied=False)

    return read


def _internvl(config: ConfigJson) -> tuple[VisionSpec, ConfigJson]:
    tower = config.section("vision_config")
    config.choice("vision_feature_select_strategy", "default", {"default": ""})
    config.choice("projector_hidden_act", "gelu", {"gelu": ""})
    spec = VisionSpec(
        "internvl",
        **_sizes(tower, 1024, 4096, 16, 448, 14, "gelu"),
        layers=_layers_up_to(config, "vision_feature_layer", tower.count("num_hidden_layers", 24)),
        block=_block(config),
        rms_norm=bool(tower.choice("norm_type", "layer_norm", _IS_RMS)),
        qk_norm=tower.flag("use_qk_norm", False),
        qkv_bias=tower.flag("attention_bias", False),
        final_norm=not tower.flag("use_mean_pooling", True) and config.get("vision_feature_layer", -1) == -1,
    )
    return spec, _text(config, {"model_type": "qwen2"}, tied=True)


def _internvl_chat(config: ConfigJson) -> tuple[VisionSpec, ConfigJson]:
    tower, text = config.section("vision_config"), config.section("llm_config")
    sizes = _sizes(tower, 3200, 12800, 25, 224, 14, "gelu")
    sizes["tile"] = config.count("force_image_size", sizes["tile"])
    spec = VisionSpec(
        "internvl_chat",
        **sizes,
        layers=_layers_up_to(config, "select_layer", tower.count("num_hidden_layers", 48)),
        block=_block(config),
        rms_norm=bool(tower.choice("norm_type", "rms_norm", _IS_RMS)),
        qk_norm=tower.flag("qk_normalization", True),
        qkv_bias=tower.flag("qkv_bias", False),
        by_columns=config.choice("ps_version", "v1", {"v1": "v1", "v2": "v2"}) == "v1",
    )
    named = str(next(iter(text.get("architectures", ())), "")).removesuffix("ForCausalLM").lower()
    return spec, text.with_defaults({"model_type": named})


def _xcomposer(config: ConfigJson) -> tuple[VisionSpec, ConfigJson]:
    """The published config.json says nothing of these sizes, which stand in the model's code."""
    tower = config.with_defaults({"vision_config": {}}).section("vision_config").with_defaults({"layer_norm_eps": 1e-5})
    spec = VisionSpec(
        "xcomposer",
        **_sizes(tower, 1024, 4096, 16, 560, 14, "quick_gelu"),
        layers=tower.count("num_hidden_layers", 24),
        block=2,
        adapter_rank=config.count("plora_rank", 256),
    )
    return spec, config


TOWERS: dict[str, _Reader] = {
    "idefics3": _idefics("idefics3"),
    "smolvlm": _idefics("smolvlm"),
    "internvl": _internvl,
    "internvl_chat": _internvl_chat,
}


def read_tower(config: ConfigJson) -> tuple[VisionSpec | None, ConfigJson]:
    is_xcomposer = config.get("architectures") == ["InternLMXComposer2ForCausalLM"]
    if not (read := _xcomposer if is_xcomposer else TOWERS.get(config.get("model_type"))):
        return None, config
    spec, text = read(config)
    if spec.hidden_size % spec.heads or not spec.tokens_per_side or spec.patches_per_side % spec.block:
        raise CheckpointError(
            f"config.json has a vision tower that does not divide: width {spec.hidden_size} into {spec.heads} heads, "
            f"{spec.patches_per_side} patches a side into blocks of {spec.block}"
        )
    return spec, text
