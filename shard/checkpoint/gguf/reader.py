"""Reads and checks the headers of a model's GGUF files, through the gguf library."""

import struct
from collections.abc import Callable
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField
from gguf.gguf_reader import READER_SUPPORTED_VERSIONS

from shard.checkpoint.bad_downloads import refuse_bad_download
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.gguf.header import GgufTensor, Header, Metadata
from shard.checkpoint.gguf.names import parts_of
from shard.checkpoint.stored import require_size

_START = struct.Struct("<4sI")  # the magic and the version
_ARRAY_START = struct.Struct("<IQ")  # the type of the items, and their number
_STRING_START = struct.Struct("<Q")  # its length
_STRINGS_PER_TICK = 1 << 14
_MALFORMED = (ValueError, LookupError, TypeError, OverflowError, RecursionError)
_KNOWN_TYPES = {kind.value for kind in GGMLQuantizationType}


def read_headers(path: Path, on_progress: Callable[[], None]) -> Header:
    """`path` is the model's only file, or any of its parts."""
    files = tuple(path.with_name(name) for name in parts_of(path.name))
    if missing := [file for file in files if not file.exists()]:
        raise CheckpointError(*(f"{file} is missing, of a model in {len(files)} parts" for file in missing[:8]))
    parts = [_read_part(file, index, on_progress) for index, file in enumerate(files)]

    tensors: dict[str, GgufTensor] = {}
    for index, (metadata, own_tensors) in enumerate(parts):
        _require_place(metadata, index, len(files))
        if repeated := sorted(own_tensors.keys() & tensors.keys()):
            raise CheckpointError(f"{metadata.path} repeats {repeated[0]}, so the parts are not of one model")
        tensors |= own_tensors
    metadata = parts[0][0]
    expected = metadata.get("split.tensors.count", len(tensors))
    if expected != len(tensors):
        raise CheckpointError(
            f"{files[0]} counts {expected} tensors, but its parts hold {len(tensors)}, so they are not of one model"
        )
    return Header(files, metadata, tensors)


def _require_place(metadata: Metadata, index: int, count: int) -> None:
    own_index = int(metadata.number("split.no", 0))
    own_count = int(metadata.number("split.count", 0)) or 1
    if (own_index, own_count) != (index, count):
        raise CheckpointError(
            f"{metadata.path} is part {own_index + 1} of {own_count} by its header, but {index + 1} of {count} by its "
            "name; give the files their original names, such as model-00001-of-00003.gguf"
        )


def _read_part(path: Path, index: int, on_progress: Callable[[], None]) -> tuple[Metadata, dict[str, GgufTensor]]:
    try:
        _check_start(path)
        reader = _Reader(path, on_progress)
        values = {name: _contents(field) for name, field in reader.fields.items()}
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror or error}") from None
    except _MALFORMED as error:
        raise CheckpointError(f"{path} is damaged ({error}); download it again") from None

    in_order = sorted(reader.tensors, key=lambda tensor: tensor.data_offset)
    for one, other in pairwise(in_order):
        if one.data_offset + one.n_bytes > other.data_offset:
            raise CheckpointError(f"{path} is damaged ({one.name} and {other.name} overlap); download it again")
    tensors = {
        each.name: GgufTensor(each.tensor_type.name, tuple(reversed(each.shape.tolist())), index, each.data_offset)
        for each in reader.tensors
    }
    return Metadata(path, values), tensors


def _check_start(path: Path) -> None:
    refuse_bad_download(path)
    require_size(path, _START.size)
    with path.open("rb") as file:
        magic, version = _START.unpack(file.read(_START.size))
    if magic != b"GGUF":
        raise CheckpointError(f"{path} is not a GGUF file: it starts with {magic!r}")
    if int.from_bytes(version.to_bytes(4, "little"), "big") in READER_SUPPORTED_VERSIONS:
        raise CheckpointError(f"{path} was written for big-endian machines; use the ordinary, little-endian file")
    if version not in READER_SUPPORTED_VERSIONS:
        versions = " and ".join(map(str, READER_SUPPORTED_VERSIONS))
        raise CheckpointError(f"{path} has version {version} of GGUF, and only {versions} can be read")


def _contents(field: ReaderField) -> Any:
    """llama.cpp takes any bytes for a string, so a stray one in a vocabulary or a licence is no damage."""
    if field.types[-1] != GGUFValueType.STRING:
        return field.contents()
    texts = [field.parts[index].tobytes().decode(errors="replace") for index in field.data]
    return texts if field.types[0] == GGUFValueType.ARRAY else texts[0]


class _Reader(GGUFReader):
    """Adds the checks that the library lacks, and reads an array in one go.

    The library makes several numpy objects for each item, which takes many seconds for a large vocabulary.
    """

    def __init__(self, path: Path, on_progress: Callable[[], None]) -> None:
        self._path = path
        self._on_progress = on_progress
        super().__init__(path)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._require_bytes(int(offset) + np.dtype(dtype).itemsize * int(count))
        self._on_progress()
        return super()._get(offset, dtype, count, override_order)

    def _require_bytes(self, end: int) -> None:
        if end > len(self.data):
            raise CheckpointError(
                f"{self._path} is truncated or damaged: its header goes on past its {len(self.data):,} bytes; "
                "download it again"
            )

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        start = orig_offs + _ARRAY_START.size
        self._require_bytes(start)
        raw_item_type, count = _ARRAY_START.unpack_from(self.data.data, orig_offs)
        item_type = GGUFValueType(raw_item_type)
        if item_type == GGUFValueType.STRING:
            end, items = self._get_strings(start, count)
        elif item_type in self.gguf_scalar_to_np:
            items = [self._get(start, self.gguf_scalar_to_np[item_type], count)]
            end = start + items[0].nbytes
        else:
            return super()._get_field_parts(orig_offs, raw_type)
        return end - orig_offs, items, list(range(len(items))), [GGUFValueType.ARRAY, item_type]

    def _get_strings(self, offset: int, count: int) -> tuple[int, list[Any]]:
        """Where they end, and the bytes of each."""
        self._require_bytes(offset + count * _STRING_START.size)
        memory = self.data.data
        strings = []
        for index in range(count):
            start = offset + _STRING_START.size
            self._require_bytes(start)
            offset = start + _STRING_START.unpack_from(memory, offset)[0]
            strings.append(memory[start:offset])
            if index % _STRINGS_PER_TICK == 0:
                self._on_progress()
        self._require_bytes(offset)
        return offset, strings

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        ends = [int(start_offs) + self._end_of(field) for field in fields]
        require_size(self._path, max(ends, default=0))
        super()._build_tensors(int(start_offs), fields)

    def _end_of(self, tensor: ReaderField) -> int:
        """In bytes, from the start of the file's data."""
        *_, shape, (raw_type,), (offset,) = (part.tolist() for part in tensor.parts)
        if raw_type not in _KNOWN_TYPES:
            raise CheckpointError(
                f"{self._path} stores {tensor.name} in type number {raw_type}, which the gguf library does not know: "
                "it is withdrawn, very new, or of a fork of llama.cpp; use a file such as Q4_K_M or Q8_0"
            )
        if offset % int(self.alignment):
            raise ValueError(f"{tensor.name} is not aligned")
        block_weights, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType(raw_type)]
        return int(offset + prod(shape) * block_bytes // block_weights)
