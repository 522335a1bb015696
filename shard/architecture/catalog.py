"""Matches the tensors in the weight files with those that the model needs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import lcm
from pathlib import Path
from typing import Self

from shard.architecture.sharding import RankShare
from shard.architecture.spec import ModelSpec
from shard.architecture.tensors import expected_tensors, matrices_of, whole_table
from shard.architecture.vision_tensors import vision_slices
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.listing import missing_indexed, missing_siblings, weight_sets
from shard.checkpoint.mismatch import abridged, mismatches
from shard.checkpoint.renaming import find_renames, unwrapped
from shard.checkpoint.safetensors_file import read_header
from shard.checkpoint.stored import ITEM_SIZES, StoredTensor
from shard.formats.base import PackedFormat, WeightFormat
from shard.formats.floats import FLOATS, ROUNDINGS, FloatFormat, RoundedFormat
from shard.formats.slices import MatrixSlice

# How the names of tensors end that training code saves although they are no weights.
_BUFFERS = ("inv_freq", "attn.bias", "masked_bias", "position_ids", "_cached", "_extra_state")
_MOST_IGNORED_SHOWN = 12
_COMPARED_STRETCHES = 5
_STRETCH_BYTES = 16384


@dataclass(frozen=True)
class Catalog:
    """A complete set: every tensor that the spec needs, by the name that its family gives it."""

    spec: ModelSpec
    tensors: dict[str, StoredTensor]
    files: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()  # for the operator, on what had to be worked around
    formats: Mapping[str, WeightFormat] = field(default_factory=dict)  # by module; one that is not here has floats

    def format_of(self, matrix: MatrixSlice) -> WeightFormat:
        return self.formats.get(matrix.module, FLOATS)

    @property
    def cut_unit(self) -> int:
        """Ranks that divide a matrix at multiples of this keep its groups whole."""
        return lcm(*(each.scheme.group or 1 for each in self.formats.values() if isinstance(each, PackedFormat)))

    def rounded(self, quantize: str) -> Self:
        """With `model.quantize` applied to each matrix that is stored as floats.

        An embedding is only looked up, so it is rounded only if it is the head as well.
        """
        if quantize not in ROUNDINGS:
            return self
        names = self.spec.names
        of_layers, of_head = ROUNDINGS[quantize]
        formats = dict(self.formats)
        for matrix in matrices_of(whole_table(self.spec)):
            stored = self.format_of(matrix)
            if isinstance(stored, FloatFormat) and (self.spec.tied or matrix.module != names.embedding):
                is_head = matrix.module in (names.head, names.embedding)
                formats[matrix.module] = RoundedFormat(stored, of_head if is_head else of_layers)
        return replace(self, formats=formats)


def find_catalog(read: Callable[[Sequence[Path]], Catalog], folder: Path, names: Collection[str]) -> Catalog:
    """From the first set of files that is complete. If none is, the problems are those of the likeliest set."""
    problems: list[str] = []
    for files in weight_sets(folder, names):
        try:
            catalog = read([folder / name for name in files])
        except CheckpointError as error:
            if not problems:
                absent = missing_siblings(files) or missing_indexed(folder, names, Path(files[0]).suffix)
                problems = [*(f"{folder / name} is missing" for name in absent), *error.problems]
            continue
        if not problems:
            return catalog
        return replace(catalog, notes=(f"using {', '.join(files)}, because {problems[0]}", *catalog.notes))
    raise CheckpointError(*problems)


def read_catalog(spec: ModelSpec, files: Sequence[Path]) -> Catalog:
    """The catalog's spec is untied if the files show that config.json is wrong to tie the head."""
    found = read_all(files)
    embedding = f"{spec.names.embedding}.weight"
    head = f"{spec.names.head}.weight"
    untied = replace(spec, tied=False)
    expected = {name: each.shape for name, each in expected_tensors(untied, {}).items()}
    sources, notes = _find_sources(spec, expected, head, found)
    unused = found.keys() - sources.values()

    has_both = embedding in sources and head in sources
    if spec.tied and has_both and _differ(found[sources[embedding]], found[sources[head]]):
        spec = untied
        notes.append(f"config.json ties {head} to the embedding, but they differ, so both are used")
    if spec.tied:
        del expected[head]
        if embedding not in sources and head in sources:
            sources[embedding] = sources[head]
            notes.append(f"the tied embedding is read from {sources[head]}")

    if problems := mismatches(expected, sources, found):
        raise CheckpointError(*problems)
    if ignored := abridged(sorted(name for name in unused if not name.endswith(_BUFFERS))):
        shown = ", ".join(ignored[:_MOST_IGNORED_SHOWN])
        notes.append(f"config.json has no use for these tensors, so they are ignored: {shown}")
    return Catalog(spec, {name: found[sources[name]] for name in expected}, tuple(files), tuple(notes))


def read_all(files: Sequence[Path]) -> dict[str, StoredTensor]:
    """Every tensor in these files. A tensor may be in two of them only if it is the same in both."""
    found: dict[str, StoredTensor] = {}
    problems: list[str] = []
    for path in files:
        try:
            tensors = read_header(path)
        except CheckpointError as error:
            problems += error.problems
            continue
        for name, tensor in tensors.items():
            if name in found and not name.endswith(_BUFFERS) and _differ(tensor, found[name]):
                problems.append(f"{found[name].path} and {path.name} hold different {name}; remove the stale file")
                break
        found |= tensors
    if problems:
        raise CheckpointError(*problems)
    return found


def _find_sources(
    spec: ModelSpec, expected: Collection[str], head: str, found: Mapping[str, StoredTensor]
) -> tuple[dict[str, str], list[str]]:
    """The stored name of each expected tensor that is there, and notes on the names that differ."""
    of_the_tower = {each.tensor for each in vision_slices(spec, RankShare(rank=0, ranks=1)).values()}
    of_the_decoder = [name for name in expected if name not in of_the_tower]
    sources, notes = find_renames(of_the_decoder, head, found)
    if not of_the_tower:
        return sources, notes

    plain = unwrapped(found)
    for name in of_the_tower:
        if stored := plain.get(name) or plain.get(f"model.{name}"):
            sources[name] = stored
    return sources, []  # beside a tower the decoder always stands under a prefix, which is not worth a note


def _differ(one: StoredTensor, other: StoredTensor) -> bool:
    """Compares a few stretches, which tells trained tensors apart without reading gigabytes."""
    if (one.dtype, one.shape, one.strides) != (other.dtype, other.shape, other.strides):
        return True
    length = one.span * ITEM_SIZES.get(one.dtype, 1)
    stretch = min(length, _STRETCH_BYTES)
    with one.path.open("rb") as first, other.path.open("rb") as second:
        for index in range(_COMPARED_STRETCHES):
            start = (length - stretch) * index // (_COMPARED_STRETCHES - 1)
            first.seek(one.offset + start)
            second.seek(other.offset + start)
            if first.read(stretch) != second.read(stretch):
                return True
    return False
