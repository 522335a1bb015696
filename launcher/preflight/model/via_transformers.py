"""Preflight for a model that has no native family, and runs through transformers."""

import importlib.util
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.preflight.ask_python import ChildInterpreter
from shard.architecture.catalog import Catalog, read_all
from shard.architecture.families import FAMILIES
from shard.architecture.layers.attention import AttentionSpec
from shard.architecture.layers.base import LayerNormNames, LayerSpec
from shard.architecture.layers.mlp import MlpSpec
from shard.architecture.layers.norm import NormSpec
from shard.architecture.spec import ModelSpec
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.mismatch import mismatches
from shard.checkpoint.renaming import unwrapped
from shard.checkpoint.stored import FLOAT_TYPES
from shard.formats.methods.settings import find_settings, method_of


@dataclass(frozen=True)
class TransformersDescription:
    """What transformers has said about a model."""

    spec: ModelSpec
    layouts: list[dict[str, list[int]]]  # the sets of tensors, with their shapes, of which it can load any one
    aliases: dict[str, str]  # the other name under which a tied tensor may be stored
    base_prefix: str  # what the names in a base model's checkpoint lack

    def read_catalog(self, files: Sequence[Path]) -> Catalog:
        found = read_all(files)
        stored_names = unwrapped(found)
        problems = [mismatches(layout, self._find_sources(layout, stored_names), found) for layout in self.layouts]
        if all(problems):
            raise CheckpointError(*min(problems, key=len))
        floats = {name: tensor for name, tensor in found.items() if tensor.dtype in FLOAT_TYPES}
        note = f"{self.spec.family} has no native family, so it runs through transformers, which is slower"
        return Catalog(self.spec, floats, tuple(files), (note,))

    def _find_sources(self, layout: Mapping[str, list[int]], stored_names: Mapping[str, str]) -> dict[str, str]:
        """The stored name of each tensor of the layout that is there."""
        sources = {}
        for name in layout:
            alias = self.aliases.get(name, name)
            for candidate in (name, name.removeprefix(self.base_prefix), alias, alias.removeprefix(self.base_prefix)):
                if candidate in stored_names:
                    sources[name] = stored_names[candidate]
                    break
        return sources


def describe(config_json: Mapping[str, Any], interpreter: ChildInterpreter) -> TransformersDescription:
    model_type = config_json["model_type"]
    answer = _ask_transformers(config_json, interpreter)
    if "problem" in answer:
        raise CheckpointError(
            f"model_type {model_type} cannot be served: {answer['problem']}. Native families: {', '.join(FAMILIES)}"
        )
    if settings := find_settings(config_json):
        raise CheckpointError(
            f"this checkpoint is quantised with {method_of(settings)}, but model_type {model_type} runs through "
            "transformers, where only float weights load; serve a bfloat16 or float16 version of the model. "
            f"Native families, which may be quantised: {', '.join(FAMILIES)}"
        )
    spec = _spec_for_planning(model_type, answer["sizes"])
    return TransformersDescription(spec, answer["layouts"], answer["aliases"], answer["base_prefix"])


def _ask_transformers(config_json: Mapping[str, Any], interpreter: ChildInterpreter) -> dict[str, Any]:
    if not (importlib.util.find_spec("transformers") and importlib.util.find_spec("accelerate")):
        return {"problem": "the extra `transformers`, through which other models run, is not installed"}
    question = json.dumps(config_json)
    answer = interpreter.ask_module("asking transformers", "shard.via_transformers.describe", question)
    return dict(json.loads(answer))


def _spec_for_planning(family: str, sizes: Mapping[str, Any]) -> ModelSpec:
    """A dense model of the same sizes, which needs about the same cache and workspace."""
    attention = AttentionSpec(sizes["heads"], sizes["kv_heads"], sizes["head_dim"], softcap=sizes["attention_softcap"])
    layer = LayerSpec(attention, MlpSpec(sizes["mlp_size"], activation=""), LayerNormNames())
    return ModelSpec(
        family=family,
        vocab_size=sizes["vocab_size"],
        hidden_size=sizes["hidden_size"],
        max_positions=sizes["max_positions"],
        layers=(layer,) * sizes["layers"],
        norm=NormSpec(eps=0.0),
        tied=False,
        float16_safe=sizes["float16_safe"],
        via_transformers=True,
    )
