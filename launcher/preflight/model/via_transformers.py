"""Preflight for a model that has no native family, and runs through transformers."""

import importlib.util
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.preflight.ask_python import Helper
from shard.architecture.catalog import Catalog, read_all
from shard.architecture.families import FAMILIES
from shard.architecture.spec import ModelSpec, Names
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.mismatch import mismatches
from shard.checkpoint.renaming import unwrapped
from shard.checkpoint.stored import ITEM_SIZES


@dataclass(frozen=True)
class Described:
    spec: ModelSpec
    layouts: list[dict[str, list[int]]]  # the ways in which transformers would save it
    aliases: dict[str, str]  # where else a tied tensor may be
    base: str  # the prefix that a base model's checkpoint lacks

    def read_catalog(self, files: Sequence[Path]) -> Catalog:
        found = read_all(files)
        plain, attempts = unwrapped(found), []
        for layout in self.layouts:
            sources = {}
            for name in layout:
                names = (
                    form
                    for each in (name, self.aliases.get(name, name))
                    for form in (each, each.removeprefix(self.base))
                )
                if stored := next(filter(None, map(plain.get, names)), None):
                    sources[name] = stored
            attempts.append(mismatches(layout, sources, found))
        if all(attempts):
            raise CheckpointError(*min(attempts, key=len))
        note = f"{self.spec.family} has no native family, so it runs through transformers, which is slower"
        return Catalog(
            self.spec, {name: each for name, each in found.items() if each.dtype in ITEM_SIZES}, tuple(files), (note,)
        )


def describe(settings: Mapping[str, Any], helper: Helper) -> Described:
    kind = settings["model_type"]
    answer = {"problem": "the extra `transformers`, through which other models run, is not installed"}
    if importlib.util.find_spec("transformers") and importlib.util.find_spec("accelerate"):
        answer = json.loads(
            helper.ask("asking transformers", "-m", "shard.via_transformers.describe", question=json.dumps(settings))
        )
    if "problem" in answer:
        raise CheckpointError(
            f"model_type {kind} cannot be served: {answer['problem']}. Native families: {', '.join(FAMILIES)}"
        )
    facts: dict[str, Any] = dict(answer)
    sizes = facts.pop("sizes")
    layers = sizes.pop("layers")
    unused: dict[str, Any] = {"names": Names(), "rope": None, "activation": "", "norm_eps": 0.0, "tied": False}
    return Described(ModelSpec(family=kind, via_transformers=True, windows=(0,) * layers, **unused, **sizes), **facts)
