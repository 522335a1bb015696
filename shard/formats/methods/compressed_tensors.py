"""The settings of compressed-tensors, which llm-compressor writes."""

from dataclasses import replace
from typing import Literal

from shard.checkpoint.config_json import ConfigJson
from shard.formats.declared import DeclaredFormat
from shard.formats.fp4 import COMPRESSED_MXFP4, COMPRESSED_NVFP4
from shard.formats.methods.fp8 import fp8_format
from shard.formats.methods.module_lists import ModuleList, Role, Rule, read_names
from shard.formats.methods.settings import read_bits, read_block, read_group, read_sections, unsupported
from shard.formats.scaled import ScaledFormat
from shard.formats.scales import Scales
from shard_kernels.packed.scheme import PLANES

_NAME = "compressed-tensors"
_FP4_LAYOUTS = {"nvfp4-pack-quantized": COMPRESSED_NVFP4, "mxfp4-pack-quantized": COMPRESSED_MXFP4}
_OTHER_LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized")
_ROLES_BY_CLASS = {"Linear": (Role.IN_A_LAYER, Role.HEAD), "Embedding": (Role.EMBEDDING,)}


def compressed_tensors(settings: ConfigJson) -> list[DeclaredFormat]:
    if settings.get("transform_config"):
        raise unsupported(f"{_NAME} and transforms, such as SpinQuant's or QuIP's rotations")
    if settings.get("sparsity_config"):
        sparse_layout = settings.section("sparsity_config").get("format", "dense")
        if sparse_layout != "dense":
            raise unsupported(f"{_NAME} in the sparse layout {sparse_layout}")
    formats = [_format_of_group(settings, group) for group in read_sections(settings, "config_groups")]
    return [each for each in formats if each]


def compressed_tensors_rules(settings: ConfigJson) -> list[Rule]:
    """A group that targets a module by its name goes before one that targets its class."""
    by_name = []
    by_class = []
    for group in read_sections(settings, "config_groups"):
        weight_format = _format_of_group(settings, group)
        targets = read_names(group, "targets") or ["Linear"]
        by_name.append(Rule(weight_format, ModuleList(targets)))
        by_class += [Rule(weight_format, roles=_ROLES_BY_CLASS[each]) for each in targets if each in _ROLES_BY_CLASS]
    return by_name + by_class


def _format_of_group(settings: ConfigJson, group: ConfigJson) -> DeclaredFormat | None:
    layout = str(group.get("format") or settings.get("format", "dense"))
    if not group.get("weights") or layout == "dense":
        return None
    return _read_format(layout, group.section("weights"))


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
