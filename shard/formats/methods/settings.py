"""Finds a checkpoint's quantisation settings, and reads those that all methods have."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from shard.checkpoint.config_json import ConfigJson, decoder_sections, read_json
from shard.checkpoint.errors import CheckpointError
from shard_kernels.packed.scheme import LEAST_GROUP

_KEY = "quantization_config"
_ALL_INPUTS = -1


def find_settings(config: Mapping[str, Any]) -> ConfigJson | None:
    for section in decoder_sections(config):
        for key in (_KEY, "compression_config"):  # compressed-tensors began with the second
            if section.get(key):
                return ConfigJson(section).section(key)
    return None


def with_side_files(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """config.json, completed with the settings that some quantisers keep in a file of their own."""
    beside = _read_side_files(folder)
    given = find_settings(config)
    if not beside or (given and given.get("quant_method", beside["quant_method"]) != beside["quant_method"]):
        return config
    return config | {_KEY: {**beside, **(given.values if given else {})}}


def _read_side_files(folder: Path) -> dict[str, Any]:
    if values := read_json(folder / "quantize_config.json", required=False):
        return {"quant_method": "gptq"} | values
    if values := read_json(folder / "quant_config.json", required=False):  # other tools use that name too
        renamed = {"bits": values.get("w_bit"), "group_size": values.get("q_group_size")}
        if all(renamed.values()):
            return {"quant_method": "awq"} | values | renamed
    values = read_json(folder / "hf_quant_config.json", required=False).get("quantization", {})
    if isinstance(values, dict) and values.get("quant_algo"):  # without one, only the cache is quantised
        return {"quant_method": "modelopt"} | values
    return {}


def method_of(settings: ConfigJson) -> str:
    """Some writers name no method."""
    if method := settings.get("quant_method"):
        return str(method).lower().replace("compressed_tensors", "compressed-tensors")
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    if settings.get("quant_algo"):
        return "modelopt"
    return "a method that its quantization_config does not name, as in MLX's checkpoints"


def unsupported(what: str) -> CheckpointError:
    """Only for a native family, since the advice holds for no other."""
    return CheckpointError(
        f"this checkpoint is quantised with {what}, which is not supported; serve a version of the model in a format "
        "that docs/formats/quantisation.md lists, "
        'or its original weights with model.quantize = "int4" or "int8"'
    )


def read_bits(settings: ConfigJson, key: str, method: str, supported: Collection[int]) -> int:
    bits = settings.count(key)
    if bits not in supported:
        raise unsupported(f"{method} at {bits} bits")
    return bits


def read_group(settings: ConfigJson, method: str, default: int | None = None) -> int:
    """0 stands for all inputs."""
    if settings.get("group_size", default) == _ALL_INPUTS:
        return 0
    return _checked_group(settings.count("group_size", default), method)


def read_block(settings: ConfigJson, key: str, method: str) -> tuple[int, int]:
    """The outputs and the inputs that share a scale."""
    block = settings.get(key)
    if not isinstance(block, list) or len(block) != 2:
        raise CheckpointError(f"config.json has {key} = {block}, which should be two positive integers")
    rows, group = (ConfigJson({key: side}).count(key) for side in block)
    return rows, _checked_group(group, method)


def read_sections(settings: ConfigJson, key: str) -> list[ConfigJson]:
    """The objects that an optional object holds."""
    sections = settings.optional_section(key)
    return [ConfigJson(each) for each in sections.values.values() if isinstance(each, dict)]


def _checked_group(group: int, method: str) -> int:
    if group % LEAST_GROUP:
        raise unsupported(f"{method} in groups of {group} (no multiple of {LEAST_GROUP})")
    return group
