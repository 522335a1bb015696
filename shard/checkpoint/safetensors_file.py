"""Finds where each tensor lies in a weight file, without reading any of them."""

import json
import struct
from math import prod
from pathlib import Path

from shard.checkpoint.bad_downloads import identify
from shard.checkpoint.bin_file import read_pickled
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.stored import ITEM_SIZES, StoredTensor, require_size

_SAFETENSORS_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}
_MAX_HEADER = 100_000_000  # the format's own limit


def read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        if impostor := identify(path):
            raise CheckpointError(f"{path} {impostor}")
        return read_pickled(path) if path.suffix == ".bin" else _read_safetensors(path)
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError, struct.error) as error:
        raise CheckpointError(f"{path} is damaged or not a weight file ({error}); download it again") from None


def _read_safetensors(path: Path) -> dict[str, StoredTensor]:
    # The safetensors library neither gives offsets nor says how short a truncated file is.
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        if length > _MAX_HEADER:
            raise ValueError("no safetensors header")
        require_size(path, 8 + length)
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    tensors, last = {}, 0
    for name, entry in header.items():
        shape, (begin, end) = tuple(entry["shape"]), entry["data_offsets"]
        dtype = _SAFETENSORS_TYPES.get(entry["dtype"], entry["dtype"])
        if begin < 0 or (dtype in ITEM_SIZES and end - begin != prod(shape) * ITEM_SIZES[dtype]):
            raise ValueError(f"the size of {name} does not fit its shape")
        strides = tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))
        tensors[name], last = StoredTensor(path, dtype, shape, strides, 8 + length + begin), max(last, end)
    require_size(path, 8 + length + last)
    return tensors
