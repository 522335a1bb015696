"""Finds where each tensor lies in a weight file, without reading any of them."""

import json
import re
import struct
from contextlib import suppress
from math import prod
from pathlib import Path

from safetensors import SafetensorError, safe_open

from shard.checkpoint.bad_downloads import refuse_bad_download
from shard.checkpoint.bin_file import read_bin_file
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.stored import StoredTensor, contiguous_strides, require_size

_TYPES = {
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "uint8",  # an exponent alone, which other writers store as a plain byte
    "I8": "int8",
    "U8": "uint8",
    "I32": "int32",
    "I64": "int64",
}
_HEADER_LENGTH = struct.Struct("<Q")
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, struct.error)


def read_header(path: Path) -> dict[str, StoredTensor]:
    """The tensors of a safetensors or PyTorch .bin file, by name."""
    try:
        refuse_bad_download(path)
        if path.suffix == ".bin":
            return read_bin_file(path)
        return _read_safetensors(path)
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror or error}") from None
    except (SafetensorError, *_MALFORMED) as error:
        raise CheckpointError(f"{path} is damaged or not a weight file ({error}); download it again") from None


def _read_safetensors(path: Path) -> dict[str, StoredTensor]:
    """The library gives no offsets, but it has checked that the tensors follow the header without a gap."""
    try:
        entries = _entries_in_file_order(path)
    except SafetensorError:
        _refuse_truncated(path)
        raise
    with path.open("rb") as file:
        (header_bytes,) = _HEADER_LENGTH.unpack(file.read(_HEADER_LENGTH.size))
    offset = _HEADER_LENGTH.size + header_bytes
    tensors = {}
    for name, dtype, shape in entries:
        tensors[name] = StoredTensor(path, _TYPES.get(dtype, dtype), shape, contiguous_strides(shape), offset)
        offset += prod(shape) * _bits_per_element(dtype) // 8
    return tensors


def _entries_in_file_order(path: Path) -> list[tuple[str, str, tuple[int, ...]]]:
    """The name, type and shape of each tensor."""
    entries = []
    with safe_open(path, "np") as file:
        for name in file.offset_keys():
            tensor = file.get_slice(name)
            entries.append((name, tensor.get_dtype(), tuple(tensor.get_shape())))
    return entries


def _bits_per_element(dtype: str) -> int:
    """The first number in a type's name is its width, as in BF16, U8, F4 and F8_E4M3. Only BOOL has none."""
    if width := re.search(r"\d+", dtype):
        return int(width[0])
    return 8


def _refuse_truncated(path: Path) -> None:
    """Raises if the file is shorter than its header says, since the library does not tell by how much."""
    with suppress(*_MALFORMED), path.open("rb") as file:
        (header_bytes,) = _HEADER_LENGTH.unpack(file.read(_HEADER_LENGTH.size))
        if header_bytes > _MAX_HEADER_BYTES:
            return
        data_start = _HEADER_LENGTH.size + header_bytes
        require_size(path, data_start)
        header = json.loads(file.read(header_bytes))
        data_bytes = max(entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__")
        require_size(path, data_start + data_bytes)
