"""The settings of compressed-tensors, which llm-compressor writes."""

from dataclasses import replace
from typing import Literal

from shard.checkpoint.config_json import ConfigJson
from shard.formats.declared import DeclaredFormat
from shard.formats.fp4 import COMPRESSED_MXFP4, COMPRESSED_NVFP4
from shard.formats.methods.fp8 import fp8_format
from shard.formats.methods.settings import read_bits, read_block, read_group, read_sections, unsupported
from shard.formats.scaled import ScaledFormat
from shard.formats.scales import Scales
from shard_kernels.packed.scheme import PLANES

_NAME = "compressed-tensors"
_FP4_LAYOUTS = {"nvfp4-pack-quantized": COMPRESSED_NVFP4, "mxfp4-pack-quantized": COMPRESSED_MXFP4}
_OTHER_LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized")


def compressed_tensors(settings: ConfigJson) -> list[DeclaredFormat]:
    if settings.get("transform_config"):
        raise unsupported(f"{_NAME} and transforms, such as SpinQuant's or QuIP's rotations")
    if settings.get("sparsity_config"):
        sparse_layout = settings.section("sparsity_config").get("format", "dense")
        if sparse_layout != "dense":
            raise unsupported(f"{_NAME} in the sparse layout {sparse_layout}")
    formats: list[DeclaredFormat] = []
    for group in read_sections(settings, "config_groups"):
        layout = str(group.get("format") or settings.get("format", "dense"))
        if group.get("weights") and layout != "dense":
            formats.append(_read_format(layout, group.section("weights")))
    return formats


def _read_format(layout: str, weights: ConfigJson) -> DeclaredFormat:
    if layout in _FP4_LAYOUTS:
        return _FP4_LAYOUTS[layout]
    if layout not in _OTHER_LAYOUTS:
        raise unsupported(f"{_NAME} in the layout {layout}")
    rows, group = _read_strategy(weights)
    is_symmetric = weights.flag("symmetric", True)
    if weights.get("type", "int") == "int":
        storage: Literal["int8", "int32"] = "int32" if layout == "pack-quantized" else "int8"
        bits = read_bits(weights, "num_bits", _NAME, PLANES)
        weight_format = ScaledFormat(storage, bits, Scales((".weight_scale",), rows, group))
        if not is_symmetric:
            weight_format = replace(weight_format, zeros=storage if rows == 1 else "int8")
    else:
        read_bits(weights, "num_bits", f"{_NAME} as {layout} floats", [8])
        if not is_symmetric:
            raise unsupported(f"{_NAME} as FP8 with zero points")
        weight_format = fp8_format(rows, group)
    return replace(weight_format, has_group_tensor=weights.get("actorder") in ("group", "dynamic", True))


def _read_strategy(weights: ConfigJson) -> tuple[int, int]:
    """The outputs and the inputs that share a scale, where 0 is all."""
    strategy = weights.get("strategy", "group" if weights.get("group_size") else "tensor")
    match strategy:
        case "tensor":
            return 0, 0
        case "channel":
            return 1, 0
        case "group":
            return 1, read_group(weights, _NAME)
        case "block":
            return read_block(weights, "block_structure", _NAME)
    raise unsupported(f"{_NAME} and scales by {strategy}")
