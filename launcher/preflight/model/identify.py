"""Works out from config.json what kind of model a folder holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from launcher.preflight.ask_python import ChildInterpreter
from launcher.preflight.model import via_transformers
from shard.architecture.catalog import Catalog, read_catalog
from shard.architecture.families import is_native, read_spec
from shard.architecture.spec import ModelSpec
from shard.checkpoint.config_json import read_json
from shard.checkpoint.listing import refuse_other_kinds


@dataclass(frozen=True)
class IdentifiedModel:
    folder: Path
    config: dict[str, Any]  # config.json
    spec: ModelSpec
    read_catalog: Callable[[Sequence[Path]], Catalog]  # matches a set of weight files with the spec


def identify_model(
    folder: Path, names: list[str], interpreter: ChildInterpreter, *, weights: bool = True
) -> IdentifiedModel:
    """Raises if the model cannot be served. Of the files in `names`, only the small ones need be in the folder."""
    if weights:
        refuse_other_kinds(folder, names)
    config = read_json(folder / "config.json")
    if is_native(config):
        spec = read_spec(config)
        return IdentifiedModel(folder, config, spec, partial(read_catalog, spec))
    described = via_transformers.describe(config, interpreter)
    return IdentifiedModel(folder, config, described.spec, described.read_catalog)
