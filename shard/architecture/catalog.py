"""Matches the tensors in the weight files with those that the model needs."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from shard.architecture.sharding import rank_shares
from shard.architecture.spec import ModelSpec
from shard.architecture.tensors import tensor_slices
from shard.architecture.vision_tensors import vision_slices
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.listing import missing_indexed, missing_siblings, weight_sets
from shard.checkpoint.mismatch import abridged, mismatches
from shard.checkpoint.renaming import find_renames, unwrapped
from shard.checkpoint.safetensors_file import read_header
from shard.checkpoint.stored import ITEM_SIZES, StoredTensor

_BUFFERS = ("inv_freq", "attn.bias", "masked_bias", "position_ids", "_cached", "_extra_state")


@dataclass(frozen=True)
class Catalog:
    """A complete set: every tensor that the spec needs, by the name that its family gives it."""

    spec: ModelSpec
    tensors: dict[str, StoredTensor]
    files: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()


def find_catalog(read: Callable[[Sequence[Path]], Catalog], folder: Path, names: Collection[str]) -> Catalog:
    """From the first set of files that is complete. If none is, the problems are those of the likeliest."""
    problems: list[str] = []
    for files in weight_sets(folder, names):
        try:
            catalog = read([folder / name for name in files])
        except CheckpointError as error:
            absent = missing_siblings(files) or missing_indexed(folder, names, Path(files[0]).suffix)
            problems = problems or [*(f"{folder / name} is missing" for name in absent), *error.problems]
            continue
        notes = [f"using {', '.join(files)}, because {problems[0]}"] if problems else []
        return replace(catalog, notes=(*notes, *catalog.notes))
    raise CheckpointError(*problems)


def read_catalog(spec: ModelSpec, files: Sequence[Path]) -> Catalog:
    found = read_all(files)
    embedding, head = f"{spec.names.embedding}.weight", f"{spec.names.head}.weight"
    untied = replace(spec, tied=False)
    (whole,) = rank_shares(spec, 1)
    expected = {cut.tensor: cut.shape for cut in tensor_slices(untied, whole).values()}
    tower, plain = {cut.tensor for cut in vision_slices(spec, whole).values()}, unwrapped(found)
    sources, notes = find_renames([name for name in expected if name not in tower], head, found)
    if tower:
        notes = []  # its decoder always stands under a prefix
        sources |= {name: stored for name in tower if (stored := plain.get(name) or plain.get(f"model.{name}"))}
    unused = found.keys() - sources.values()
    if (
        spec.tied
        and embedding in sources
        and head in sources
        and _differ(found[sources[embedding]], found[sources[head]])
    ):
        spec = untied
        notes.append(f"config.json ties {head} to the embedding, but they differ, so both are used")
    elif spec.tied:
        del expected[head]
        if embedding not in sources and head in sources:
            sources[embedding] = sources[head]
            notes.append(f"the tied embedding is read from {sources[head]}")

    if problems := mismatches(expected, sources, found):
        raise CheckpointError(*problems)
    if ignored := abridged(sorted(name for name in unused if not name.endswith(_BUFFERS))):
        notes.append(f"config.json has no use for these tensors, so they are ignored: {', '.join(ignored[:12])}")
    return Catalog(spec, {name: found[sources[name]] for name in expected}, tuple(files), tuple(notes))


def read_all(files: Sequence[Path]) -> dict[str, StoredTensor]:
    found: dict[str, StoredTensor] = {}
    problems: list[str] = []
    for path in files:
        try:
            tensors = read_header(path)
        except CheckpointError as error:
            problems += error.problems
            continue
        twice = (name for name in tensors if name in found and not name.endswith(_BUFFERS))
        if clash := next((name for name in twice if _differ(tensors[name], found[name])), None):
            problems.append(f"{found[clash].path} and {path.name} hold different {clash}; remove the stale file")
        found |= tensors
    if problems:
        raise CheckpointError(*problems)
    return found


def _differ(one: StoredTensor, other: StoredTensor) -> bool:
    """Compares a few stretches, which tells trained tensors apart without reading gigabytes."""
    if (one.dtype, one.shape, one.strides) != (other.dtype, other.shape, other.strides):
        return True
    length = one.span * ITEM_SIZES.get(one.dtype, 1)
    stretch = min(length, 16384)
    with one.path.open("rb") as first, other.path.open("rb") as second:
        for part in range(5):
            at = (length - stretch) * part // 4
            first.seek(one.offset + at)
            second.seek(other.offset + at)
            if first.read(stretch) != second.read(stretch):
                return True
    return False
