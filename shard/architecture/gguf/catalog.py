"""Matches the tensors of GGUF files with those that their model needs.

Preflight reads the headers, whose vocabulary makes that slow, and keeps the little that a shard needs in a
*description*. That travels in the plan, in the place of config.json.
"""

import re
import struct
from collections.abc import Mapping, Sequence
from functools import cache
from math import prod
from pathlib import Path
from typing import Any

from shard.architecture.catalog import Catalog
from shard.architecture.gguf.places import Place, find_places
from shard.architecture.gguf.source import ROPE_TENSORS
from shard.architecture.gguf.spec import read_architecture, read_gguf_spec
from shard.architecture.layers.attention import AttentionSpec
from shard.architecture.spec import ModelSpec
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.gguf.header import GgufTensor, Header, Metadata
from shard.checkpoint.mismatch import abridged
from shard.checkpoint.stored import ITEM_SIZES, StoredTensor, contiguous_strides
from shard.formats.base import WeightFormat
from shard.formats.gguf import BLOCK_TYPES, GgufBlocks, PairedFloats

_FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_KEY = "gguf_description"
_MOST_SHOWN = 8


def describe(header: Header) -> dict[str, Any]:
    """Raises if the header alone shows that the model cannot be served. The result can be written as JSON."""
    read_architecture(header.metadata)
    _refuse_other_types(header)
    prefixes = ("general.architecture", header.metadata.text("general.architecture") + ".")
    description = {
        "metadata": {key: value for key, value in header.metadata.values.items() if key.startswith(prefixes)},
        "tensors": header.tensors,
        "rope_divisors": {name: _read_floats(header, name) for name in ROPE_TENSORS if name in header.tensors},
    }
    return {_KEY: description}


def is_gguf_description(config: Mapping[str, Any]) -> bool:
    return _KEY in config


def read_gguf_catalog(config: Mapping[str, Any], files: Sequence[Path]) -> Catalog:
    """Of what `describe` gave. It reads no file."""
    description = config[_KEY]
    tensors = {
        name: GgufTensor(kind, tuple(shape), part, offset)
        for name, (kind, shape, part, offset) in description["tensors"].items()
    }
    header = Header(tuple(files), Metadata(files[0], description["metadata"]), tensors)
    spec = read_gguf_spec(header, description["rope_divisors"])
    places = find_places(spec, tensors)
    _match_tensors(header, spec, places)
    stored = {name: _stored(header, place) for name, place in places.items()}
    note = f"the weights are read from {files[0].name}"
    return Catalog(spec, stored, header.files, (note,), _formats(header, spec, places))


def refuse_by_name(source: object, quantisation: str) -> None:
    """Raises if what a file's name calls its quantisation shows that it cannot be served."""
    if family := re.search("IQ[123]", quantisation):
        raise _no_kernels(source, family[0])


def _refuse_other_types(header: Header) -> None:
    others = {tensor.kind for tensor in header.tensors.values()} - BLOCK_TYPES.keys() - _FLOAT_TYPES.keys()
    if others:
        raise _no_kernels(header.files[0], ", ".join(sorted(others)))


def _no_kernels(source: object, types: str) -> CheckpointError:
    return CheckpointError(
        f"{source} has tensors of type {types}, for which there are no kernels; use a file of another quantisation, "
        "such as Q4_K_M, or for less memory IQ4_XS, Q3_K_M or Q2_K"
    )


def _read_floats(header: Header, name: str) -> list[float]:
    tensor = header.tensors[name]
    if tensor.kind != "F32" or len(tensor.shape) != 1:
        raise CheckpointError(f"{header.files[0]} needs {name} as a vector of F32")
    layout = struct.Struct(f"<{tensor.shape[0]}f")
    with header.files[tensor.part].open("rb") as file:
        file.seek(tensor.offset)
        return list(layout.unpack(file.read(layout.size)))


def _match_tensors(header: Header, spec: ModelSpec, places: Mapping[str, Place]) -> None:
    """A tensor without a use would be a computation that is left out."""
    needed = {place.tensor: place for place in places.values()}
    names_by_flaw: dict[str, list[str]] = {}
    for name in dict.fromkeys([*needed, *header.tensors]):
        if not name.startswith(spec.names.unused) and (flaw := _flaw(name, header.tensors.get(name), needed.get(name))):
            names_by_flaw.setdefault(flaw, []).append(name)
    problems = [
        f"{header.files[0]}: tensor {name} {flaw}"
        for flaw, names in names_by_flaw.items()
        for name in abridged(names)[:_MOST_SHOWN]
    ]
    if problems:
        raise CheckpointError(*problems)


def _flaw(name: str, tensor: GgufTensor | None, place: Place | None) -> str:
    if tensor is None:
        return "is missing"
    if place is None:
        is_harmless = name in ROPE_TENSORS or name.endswith(".input_scale")  # for rounding activations to FP4
        return "" if is_harmless else "has no use in its architecture as it is computed here"
    if not place.fits(tensor):
        return f"has shape {list(tensor.shape)}, but the metadata calls for {list(place.whole_shape)}"
    if tensor.kind not in _FLOAT_TYPES and not place.is_matrix:
        return f"has type {tensor.kind}, but can only be loaded as floats"
    return ""


def _stored(header: Header, place: Place) -> StoredTensor:
    """A quantised matrix is the bytes of its rows."""
    tensor = header.tensors[place.tensor]
    shape = place.shape
    if block_type := BLOCK_TYPES.get(tensor.kind):
        shape = (shape[0], shape[1] // block_type.weights * block_type.size)
    dtype = _FLOAT_TYPES.get(tensor.kind, "uint8")
    offset = tensor.offset + place.piece * prod(shape) * ITEM_SIZES[dtype]
    return StoredTensor(header.files[tensor.part], dtype, shape, contiguous_strides(shape), offset)


def _formats(header: Header, spec: ModelSpec, places: Mapping[str, Place]) -> dict[str, WeightFormat]:
    architecture, _ = read_architecture(header.metadata)
    paired_rows = {}
    for index, layer in enumerate(spec.layers):
        if architecture.pairs_rows and isinstance(layer.mixer, AttentionSpec):
            for name in (layer.mixer.names.query, layer.mixer.names.key):
                paired_rows[spec.names.layer.format(index) + name] = layer.mixer.head_dim

    formats: dict[str, WeightFormat] = {}
    blocks = cache(GgufBlocks)  # so that thousands of experts share one
    for name, place in places.items():
        if not place.is_matrix:
            continue
        module = name.removesuffix(".weight")
        kind = header.tensors[place.tensor].kind
        if kind in BLOCK_TYPES:
            has_scale = kind == "NVFP4" and f"{module}.scale" in places
            formats[module] = blocks(kind, paired_rows.get(module, 0), has_scale)
        elif module in paired_rows:
            formats[module] = PairedFloats(paired_rows[module])
    return formats
