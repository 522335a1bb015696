"""Reads config.json's `quantization_config`. Each method is a function from it to the formats that it declares."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shard.checkpoint.config_json import ConfigJson
from shard.formats.declared import DeclaredFormat, Quantization
from shard.formats.fp4 import MXFP4_BLOCKS
from shard.formats.methods import compressed_tensors, fp8, integer, modelopt
from shard.formats.methods.settings import find_settings, method_of, unsupported

METHODS: dict[str, Callable[[ConfigJson], Sequence[DeclaredFormat]]] = {
    "awq": integer.awq,
    "gptq": integer.gptq,
    "auto-round": integer.auto_round,
    "compressed-tensors": compressed_tensors.compressed_tensors,
    "fp8": fp8.fp8,
    "modelopt": modelopt.modelopt,
    "mxfp4": lambda _: [MXFP4_BLOCKS],
}


def read_quantization(config: Mapping[str, Any]) -> Quantization | None:
    """None if the checkpoint has floats. Raises for a method or a variant of one that is not supported."""
    settings = find_settings(config)
    if settings is None:
        return None
    method = method_of(settings)
    if method not in METHODS:
        raise unsupported(method)
    return Quantization(method, tuple(dict.fromkeys(METHODS[method](settings))))
