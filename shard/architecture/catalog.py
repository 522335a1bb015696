"""Matches the tensors in the weight files with those that the model needs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from math import lcm
from pathlib import Path
from typing import Self

from shard.architecture.module_formats import choose_formats, unexplained
from shard.architecture.spec import ModelSpec
from shard.architecture.stacked_experts import unstack_experts
from shard.architecture.stored_names import StoredNames
from shard.architecture.tensors import expected_tensors, whole_table
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.listing import missing_indexed, missing_siblings, weight_sets
from shard.checkpoint.mismatch import BUFFERS, list_ignored, mismatches
from shard.checkpoint.safetensors_file import read_header
from shard.checkpoint.stored import ITEM_SIZES, StoredTensor
from shard.formats.base import PackedFormat, WeightFormat
from shard.formats.floats import FLOATS, ROUNDINGS, FloatFormat, RoundedFormat
from shard.formats.slices import MatrixSlice

_ADVICE_ON_QUANTISED_FILES = (
    "the tensors must agree with config.json and its quantization_config; download all files of one revision again"
)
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
        distinct = {id(each): each for each in self.formats.values()}.values()  # hashing all would be slow
        return lcm(*(each.scheme.group or 1 for each in distinct if isinstance(each, PackedFormat)))

    def rounded(self, quantize: str) -> Self:
        """With `model.quantize` applied to each matrix that is stored as floats.

        An embedding is only looked up, so it is rounded only if it is the head as well.
        """
        if quantize not in ROUNDINGS:
            return self
        names = self.spec.names
        of_layers, of_head = ROUNDINGS[quantize]
        formats = dict(self.formats)
        rounded = cache(RoundedFormat)
        for key, matrix in whole_table(self.spec).items():
            is_looked_up = key == "layer_inputs.table" or (key == "embedding" and not self.spec.tied)
            if not isinstance(matrix, MatrixSlice) or matrix.as_floats or is_looked_up:
                continue
            stored = self.format_of(matrix)
            if isinstance(stored, FloatFormat):
                is_head = matrix.module in (names.head, names.embedding)
                formats[matrix.module] = rounded(stored, of_head if is_head else of_layers)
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
    if spec.mixtures:
        found = unstack_experts(found, spec.mixtures[0])  # a model's mixtures are all of one shape
    names = StoredNames(spec, found)
    untied = replace(spec, tied=False)
    formats = choose_formats(untied, names.look_up)
    expected = expected_tensors(untied, formats)
    sources = {name: stored for name in expected if (stored := names.stored_name(name))}
    unused = {name for name in found.keys() - sources.values() if not names.is_known_to_be_unused(name)}
    notes = names.notes

    embedding = f"{spec.names.embedding}.weight"
    head = f"{spec.names.head}.weight"
    has_both = embedding in sources and head in sources
    if spec.tied and spec.names.head in formats:  # a quantiser has made a head of its own from the embedding
        spec = untied
    if spec.tied and has_both and _differ(found[sources[embedding]], found[sources[head]]):
        spec = untied
        notes.append(f"config.json ties {head} to the embedding, but they differ, so both are used")
    if spec.tied:
        del expected[head]
        if embedding in expected and embedding not in sources and head in sources:
            sources[embedding] = sources[head]
            notes.append(f"the tied embedding is read from {sources[head]}")

    shapes = {name: each.shape for name, each in expected.items()}
    dtypes = {name: each.dtypes for name, each in expected.items()}
    if problems := mismatches(shapes, sources, found, dtypes):
        if formats:
            problems.append(_ADVICE_ON_QUANTISED_FILES)
        raise CheckpointError(*problems)
    if spec.quantization:
        unused = unexplained(unused, found)
    if ignored := list_ignored(unused):
        notes.append(f"config.json has no use for these tensors, so they are ignored: {ignored}")
    return Catalog(spec, {name: found[sources[name]] for name in expected}, tuple(files), tuple(notes), formats)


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
            if name in found and not name.endswith(BUFFERS) and _differ(tensor, found[name]):
                problems.append(f"{found[name].path} and {path.name} hold different {name}; remove the stale file")
                break
        found |= tensors
    if problems:
        raise CheckpointError(*problems)
    return found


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
