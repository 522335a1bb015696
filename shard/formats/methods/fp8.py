"""The settings of `quant_method: fp8`."""

from shard.checkpoint.config_json import ConfigJson
from shard.checkpoint.stored import FLOAT_TYPES
from shard.formats.declared import DeclaredFormat
from shard.formats.methods.module_lists import Rule, for_all_layers, with_float32_scales
from shard.formats.methods.settings import read_block, unsupported
from shard.formats.scaled import ScaledFormat
from shard.formats.scales import EXPONENTS, Scales

_SCALE_SUFFIXES = (".weight_scale", ".weight_scale_inv")  # in spite of its name, the second multiplies too


def fp8(settings: ConfigJson) -> list[DeclaredFormat]:
    number_format = settings.get("fmt", "e4m3")
    if number_format not in ("e4m3", "e4m3fn", "float8_e4m3fn"):
        raise unsupported(f"FP8 of the type {number_format}")
    if settings.get("weight_block_size"):
        return [fp8_format(*read_block(settings, "weight_block_size", "FP8"))]
    return [fp8_format(rows=0, group=0), fp8_format(rows=1, group=0)]


def fp8_rules(settings: ConfigJson) -> list[Rule]:
    """Embeddings and the head stay floats, whether or not the settings say so."""
    return [for_all_layers(with_float32_scales(fp8(settings)[0]))]


def fp8_format(rows: int, group: int) -> ScaledFormat:
    """So many outputs and inputs share a scale, where 0 is all."""
    suffixes = _SCALE_SUFFIXES[::-1] if rows > 1 else _SCALE_SUFFIXES  # the usual one first, for the messages
    return ScaledFormat("float8_e4m3fn", 8, Scales(suffixes, rows, group, (*FLOAT_TYPES, EXPONENTS)))
