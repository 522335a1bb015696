"""The settings of NVIDIA's ModelOpt."""

from shard.checkpoint.config_json import ConfigJson
from shard.formats.declared import DeclaredFormat
from shard.formats.fp4 import MODELOPT_NVFP4
from shard.formats.methods.fp8 import fp8_format
from shard.formats.methods.module_lists import ModuleList, Rule, for_all_layers, left_as_floats, with_float32_scales
from shard.formats.methods.settings import read_sections, unsupported

_FORMATS: dict[str, DeclaredFormat] = {
    "FP8": fp8_format(rows=0, group=0),
    "FP8_PER_CHANNEL_PER_TOKEN": fp8_format(rows=1, group=0),
    "FP8_PB_WO": fp8_format(rows=128, group=128),
    "NVFP4": MODELOPT_NVFP4,
    "W4A16_NVFP4": MODELOPT_NVFP4,
}


def modelopt(settings: ConfigJson) -> list[DeclaredFormat]:
    settings = _unwrapped(settings)
    if settings.get("quant_algo") is None:  # only the cache is quantised
        return []
    if settings.get("quant_algo") != "MIXED_PRECISION":
        return [_format_of(settings)]
    # Their list may lack some modules, so the other formats remain possible.
    return [*map(_format_of, read_sections(settings, "quantized_layers")), *_FORMATS.values()]


def modelopt_rules(settings: ConfigJson) -> list[Rule]:
    settings = _unwrapped(settings)
    if settings.get("quant_algo") is None:
        return []
    if settings.get("quant_algo") != "MIXED_PRECISION":
        return [left_as_floats(settings), for_all_layers(with_float32_scales(_format_of(settings)))]
    layers = settings.section("quantized_layers")
    modules: dict[DeclaredFormat, list[str]] = {}
    for module in layers.values:
        modules.setdefault(_format_of(layers.section(module)), []).append(module)
    return [Rule(with_float32_scales(each), ModuleList(names)) for each, names in modules.items()]


def _unwrapped(settings: ConfigJson) -> ConfigJson:
    """The layout of hf_quant_config.json has one more level."""
    return settings.section("quantization") if settings.get("quantization") else settings


def _format_of(settings: ConfigJson) -> DeclaredFormat:
    algorithm = str(settings.get("quant_algo")).upper()
    if algorithm not in _FORMATS:
        raise unsupported(f"ModelOpt's {algorithm}")
    return _FORMATS[algorithm]
