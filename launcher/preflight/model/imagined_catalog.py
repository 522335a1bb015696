"""The catalog that a native model's checkpoint would have, going by its config alone."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from shard.architecture.catalog import Catalog
from shard.architecture.spec import ModelSpec
from shard.architecture.tensors import whole_table
from shard.checkpoint.config_json import decoder_sections
from shard.checkpoint.stored import FLOAT_TYPES, StoredTensor, contiguous_strides
from shard.formats.base import WeightFormat
from shard.formats.declared import DeclaredFormat
from shard.formats.methods import read_rules
from shard.formats.methods.module_lists import Role, format_by_rules
from shard.formats.slices import MatrixSlice

USUAL_DTYPE = "bfloat16"
_ROLES = {"embedding": Role.EMBEDDING, "layer_inputs.table": Role.EMBEDDING, "head": Role.HEAD}  # by key in the table
# What stands in place of "model." in a checkpoint that holds a language model beside other parts.
_NESTED_PREFIXES = ("model.language_model.", "language_model.model.", "model.text_model.")
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+")


def imagine_catalog(spec: ModelSpec, config: Mapping[str, Any]) -> Catalog:
    """Of all tensors it lists only the embedding, from which the planner takes the type of the floats."""
    dtype = declared_dtype(config)
    notes = () if dtype else (f"config.json names no dtype, so its floats are taken to be {USUAL_DTYPE}",)
    embedding = imagined_tensor(dtype or USUAL_DTYPE, (spec.vocab_size, spec.hidden_size))
    return Catalog(spec, {f"{spec.names.embedding}.weight": embedding}, notes=notes, formats=_formats(spec, config))


def imagined_tensor(dtype: str, shape: Sequence[int]) -> StoredTensor:
    """It lies in no file."""
    return StoredTensor(Path(), dtype, tuple(shape), contiguous_strides(shape), offset=0)


def declared_dtype(config: Mapping[str, Any]) -> str | None:
    declared = [section.get(key) for section in decoder_sections(config) for key in ("dtype", "torch_dtype")]
    return next((each for each in declared if each in FLOAT_TYPES), None)


def _formats(spec: ModelSpec, config: Mapping[str, Any]) -> dict[str, WeightFormat]:
    rules = read_rules(config)
    if not rules:
        return {}
    # Matching tens of thousands of names would take long, so the first expert stands for all where it can.
    are_experts_alike = not any(rule.modules.tells_experts_apart for rule in rules)

    @cache
    def format_of(module: str, role: Role) -> DeclaredFormat | None:
        return format_by_rules(rules, _spellings(spec, module), role)

    formats: dict[str, WeightFormat] = {}
    for key, matrix in whole_table(spec).items():
        # Routers are among those that load as floats. Quantisers leave them alone, often without saying so.
        if not isinstance(matrix, MatrixSlice) or matrix.as_floats:
            continue
        module = _EXPERT_NUMBER.sub("0", matrix.module) if are_experts_alike else matrix.module
        if weight_format := format_of(module, _ROLES.get(key, Role.IN_A_LAYER)):
            formats[matrix.module] = weight_format
    return formats


def _spellings(spec: ModelSpec, module: str) -> list[str]:
    """The names that a checkpoint may have for the module to which the family gives this one."""
    if not (spec.has_other_parts or spec.vision):
        return [module]
    if not module.startswith("model."):
        return [module, f"language_model.{module}"]
    return [module, *(prefix + module.removeprefix("model.") for prefix in _NESTED_PREFIXES)]
