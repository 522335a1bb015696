"""Works out from config.json what kind of model a folder holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from launcher.preflight.ask_python import ChildInterpreter
from launcher.preflight.model import via_transformers
from shard.architecture.catalog import Catalog, find_catalog, read_catalog
from shard.architecture.families import is_native, read_spec
from shard.architecture.spec import ModelSpec
from shard.checkpoint.config_json import read_json
from shard.checkpoint.gguf.header import Metadata
from shard.checkpoint.listing import refuse_other_kinds
from shard.formats.methods.settings import with_side_files


@dataclass(frozen=True)
class IdentifiedModel:
    folder: Path
    config: dict[str, Any]  # config.json, or the description of GGUF files
    spec: ModelSpec
    find_catalog: Callable[[], Catalog]  # matches the weight files with the spec
    generation_config: dict[str, Any]
    gguf: Metadata | None = None  # then no other file in the folder concerns the model


def identify_model(
    folder: Path, names: list[str], interpreter: ChildInterpreter, *, weights: bool = True
) -> IdentifiedModel:
    """Raises if the model cannot be served. Of the files in `names`, only the small ones need be in the folder."""
    if weights:
        refuse_other_kinds(folder, names)
    config = with_side_files(read_json(folder / "config.json"), folder)
    if is_native(config):
        spec = read_spec(config)
        read: Callable[[Sequence[Path]], Catalog] = partial(read_catalog, spec)
    else:
        described = via_transformers.describe(config, interpreter)
        spec = described.spec
        read = described.read_catalog
    generation_config = read_json(folder / "generation_config.json", required=False)
    return IdentifiedModel(folder, config, spec, cache(partial(find_catalog, read, folder, names)), generation_config)
