"""Reads config.json's `quantization_config`: the formats that it declares, and the modules that are to have each."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from shard.checkpoint.config_json import ConfigJson
from shard.formats.declared import DeclaredFormat, Quantization
from shard.formats.fp4 import MXFP4_BLOCKS
from shard.formats.methods import compressed_tensors, fp8, integer, modelopt
from shard.formats.methods.module_lists import ModuleList, Rule, left_as_floats
from shard.formats.methods.settings import find_settings, method_of, unsupported


class Method(NamedTuple):
    formats: Callable[[ConfigJson], Sequence[DeclaredFormat]]
    rules: Callable[[ConfigJson], Sequence[Rule]]  # for the modules that the settings do not leave as floats


METHODS = {
    "awq": Method(integer.awq, partial(integer.integer_rules, integer.awq)),
    "gptq": Method(integer.gptq, partial(integer.integer_rules, integer.gptq)),
    "auto-round": Method(integer.auto_round, partial(integer.integer_rules, integer.auto_round)),
    "compressed-tensors": Method(compressed_tensors.compressed_tensors, compressed_tensors.compressed_tensors_rules),
    "fp8": Method(fp8.fp8, fp8.fp8_rules),
    "modelopt": Method(modelopt.modelopt, modelopt.modelopt_rules),
    "mxfp4": Method(lambda _: [MXFP4_BLOCKS], lambda _: [Rule(MXFP4_BLOCKS, ModuleList(["experts"]))]),
}


def read_quantization(config: Mapping[str, Any]) -> Quantization | None:
    """None if the checkpoint has floats. Raises for a method or a variant of one that is not supported."""
    settings = find_settings(config)
    if settings is None:
        return None
    return Quantization(method_of(settings), tuple(dict.fromkeys(_method(settings).formats(settings))))


def read_rules(config: Mapping[str, Any]) -> list[Rule]:
    """What the settings say of each module's format. A checkpoint of floats has no rules."""
    settings = find_settings(config)
    if settings is None:
        return []
    return [left_as_floats(settings), *_method(settings).rules(settings)]


def _method(settings: ConfigJson) -> Method:
    name = method_of(settings)
    if name not in METHODS:
        raise unsupported(name)
    return METHODS[name]
