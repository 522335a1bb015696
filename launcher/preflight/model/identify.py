"""Works out from config.json what kind of model a folder holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from launcher.preflight.ask_python import ChildInterpreter
from launcher.preflight.model import via_transformers
from launcher.preflight.model.pooling.task import find_pooling
from launcher.preflight.model.via_transformers import TransformersDescription
from shard.architecture.catalog import Catalog, find_catalog, read_catalog
from shard.architecture.families import is_native, read_spec
from shard.architecture.pooling import PoolingSpec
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
    pooling: PoolingSpec | None = None  # if it embeds or reranks
    notes: tuple[str, ...] = ()


class Recognised(NamedTuple):
    spec: ModelSpec
    described: TransformersDescription | None  # if it runs through transformers
    pooling: PoolingSpec | None = None
    notes: tuple[str, ...] = ()


def identify_model(
    folder: Path, names: list[str], interpreter: ChildInterpreter, *, weights: bool = True, task: str = "auto"
) -> IdentifiedModel:
    """Raises if the model cannot be served. Of the files in `names`, only the small ones need be in the folder."""
    if weights:
        refuse_other_kinds(folder, names)
    config = with_side_files(read_json(folder / "config.json"), folder)
    spec, described, pooling, notes = recognise(folder, names, config, interpreter, task)
    read: Callable[[Sequence[Path]], Catalog] = described.read_catalog if described else partial(read_catalog, spec)
    generation_config = read_json(folder / "generation_config.json", required=False)
    catalog = cache(partial(find_catalog, read, folder, names))
    return IdentifiedModel(folder, config, spec, catalog, generation_config, pooling=pooling, notes=notes)


def recognise(
    folder: Path, names: list[str], config: dict[str, Any], interpreter: ChildInterpreter, task: str
) -> Recognised:
    """`task` is `model.task`."""
    has_a_family = is_native(config)
    if found := find_pooling(folder, names, config, task):
        if found.spec.route != "transformers":
            return Recognised(found.spec.read_native_spec(config), None, *found)
        described = via_transformers.describe_encoder(config, found.spec.output, interpreter)
        return Recognised(described.spec, described, *found)
    if has_a_family:
        return Recognised(read_spec(config), None)
    try:
        described = via_transformers.describe(config, interpreter)
    except via_transformers.IsAnEncoderError:
        if task == "generate":
            raise
        return recognise(folder, names, config, interpreter, "embed")
    return Recognised(described.spec, described)
