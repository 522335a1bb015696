"""Finds the tensors in a PyTorch .bin file, so that it can be mapped like any other.

The pickle is read with stand-ins for the few constructors that torch's own `weights_only` loading allows for a
state dict. Nothing that it names is imported or called.
"""

import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.stored import StoredTensor, require_size

_STORAGES = {
    "BFloat16Storage": ("bfloat16", 2),
    "HalfStorage": ("float16", 2),
    "FloatStorage": ("float32", 4),
    "DoubleStorage": ("float64", 8),
    "LongStorage": ("int64", 8),
    "IntStorage": ("int32", 4),
    "ShortStorage": ("int16", 2),
    "CharStorage": ("int8", 1),
    "ByteStorage": ("uint8", 1),
    "BoolStorage": ("bool", 1),
}
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


class _Storage(NamedTuple):
    key: str
    dtype: str
    item_size: int
    elements: int


class _Tensor(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Reader(pickle.Unpickler):
    def __init__(self, file: IO[bytes], path: Path, storages: dict[str, _Storage]) -> None:
        super().__init__(file, encoding="utf-8")
        self._path, self._storages = path, storages

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: _Tensor(
                    storage, offset, tuple(shape), tuple(strides)
                )
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch" | "torch.cuda", _ if name in _STORAGES:
                return _STORAGES[name]
        raise CheckpointError(
            f"{self._path} holds more than plain weights: loading it would run {module}.{name}, and no code from a "
            "checkpoint is ever run. Save the model as safetensors"
        )

    def persistent_load(self, saved: Any) -> _Storage:
        _, (dtype, item_size), key, _, elements, *_ = saved
        return self._storages.setdefault(key, _Storage(key, dtype, item_size, elements))


def read_pickled(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"PK"
        file.seek(0)
        try:
            content, starts = (_read_zip if zipped else _read_legacy)(file, path)
        except (zipfile.BadZipFile, EOFError, pickle.UnpicklingError, StopIteration) as error:
            raise CheckpointError(f"{path} is truncated or damaged ({error}); download it again") from None
    tensors = {}
    for name, (storage, offset, shape, strides) in _flatten(content, ""):
        tensors[name] = stored = StoredTensor(
            path, storage.dtype, shape, strides, starts[storage.key] + offset * storage.item_size
        )
        if min((offset, *strides)) < 0 or (all(shape) and offset + stored.span > storage.elements):
            raise ValueError(f"{name} lies outside its storage")
        require_size(path, starts[storage.key] + storage.elements * storage.item_size)
    return tensors


def _read_zip(file: IO[bytes], path: Path) -> tuple[Any, dict[str, int]]:
    archive, starts = zipfile.ZipFile(file), {}
    root = next(name for name in archive.namelist() if name.endswith("/data.pkl")).removesuffix("data.pkl")
    storages: dict[str, _Storage] = {}
    content = _Reader(archive.open(f"{root}data.pkl"), path, storages).load()
    if f"{root}byteorder" in archive.namelist() and archive.read(f"{root}byteorder") != b"little":
        raise ValueError("it is big-endian")
    for key, storage in storages.items():
        member = archive.getinfo(f"{root}data/{key}")
        if member.compress_type != zipfile.ZIP_STORED or member.file_size < storage.elements * storage.item_size:
            raise ValueError("its tensors are compressed or cut short")
        file.seek(member.header_offset + 26)  # the lengths of the local header's name and extra field
        starts[key] = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
    return content, starts


def _read_legacy(file: IO[bytes], path: Path) -> tuple[Any, dict[str, int]]:
    """Before torch 1.6: five pickles, then each storage behind its length."""
    storages: dict[str, _Storage] = {}
    if _Reader(file, path, storages).load() != _LEGACY_MAGIC:
        raise ValueError("no PyTorch header")
    _, _, content, keys = (_Reader(file, path, storages).load() for _ in range(4))
    starts, position = {}, file.tell()
    for key in keys:
        starts[key] = position + 8
        position += 8 + storages[key].elements * storages[key].item_size
    return content, starts


def _flatten(content: Any, prefix: str) -> Iterator[tuple[str, _Tensor]]:
    """A state dict inside another dict gets that key as a prefix."""
    for key, value in content.items():
        if isinstance(value, _Tensor):
            yield f"{prefix}{key}", value
        elif isinstance(value, dict) and prefix.count(".") < 3:
            yield from _flatten(value, f"{prefix}{key}.")
