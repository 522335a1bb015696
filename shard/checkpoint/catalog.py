"""Matches the tensors in the weight files with those that the model needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.headers import ITEM_SIZES, Stored, read_header
from shard.checkpoint.layout import cuts
from shard.checkpoint.spec import ModelSpec
from shard.checkpoint.split import shares


@dataclass(frozen=True)
class Catalog:
    """A complete set: every tensor that the spec needs, by the name that its family gives it."""

    spec: ModelSpec
    tensors: dict[str, Stored]
    notes: tuple[str, ...] = ()

    @property
    def files(self) -> list[Path]:
        return sorted({stored.path for stored in self.tensors.values()})


def read_catalog(spec: ModelSpec, files: Sequence[Path]) -> Catalog:
    found: dict[str, Stored] = {}
    problems: list[str] = []
    for path in files:
        try:
            found |= read_header(path)
        except CheckpointError as error:
            problems += error.problems
    if problems:
        raise CheckpointError(*problems)
    expected = {cut.tensor: cut.shape for cut in cuts(spec, shares(spec, 1)[0]).values()}
    for name, shape in expected.items():
        if name not in found:
            problems.append(f"tensor {name} is missing")
        elif found[name].shape != shape or found[name].dtype not in ITEM_SIZES:
            problems.append(f"tensor {name} is {found[name].dtype} {list(found[name].shape)}, not {list(shape)}")
    if problems:
        raise CheckpointError(*problems)
    return Catalog(spec, {name: found[name] for name in expected})
