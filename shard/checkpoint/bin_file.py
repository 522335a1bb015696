"""Finds the tensors in a PyTorch .bin file, so that it can be mapped like any other.

The pickle is read with stand-ins for the few constructors that torch's own `weights_only` loading allows for a
state dict. Nothing that it names is imported or called.
"""

import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.stored import StoredTensor, require_size

# The type and the bytes per element of each of torch's storage classes.
_STORAGE_CLASSES = {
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
_ZIP_MAGIC = b"PK"
# The fixed part of a zip member's local header. It ends with the lengths of the name and the extra field.
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_LENGTH_BYTES = 8
_MAX_NESTING = 3


class _Storage(NamedTuple):
    key: str
    dtype: str
    item_size: int
    elements: int

    @property
    def size(self) -> int:
        return self.elements * self.item_size


class _Tensor(NamedTuple):
    storage: _Storage
    offset: int  # in elements, from the start of the storage
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Contents(NamedTuple):
    saved: Any  # what was given to torch.save, with a _Tensor in the place of each tensor
    storage_starts: dict[str, int]  # the offset in the file of each storage, by its key


def _rebuild_tensor(storage: _Storage, offset: int, shape: Sequence[int], strides: Sequence[int], *_: Any) -> _Tensor:
    return _Tensor(storage, offset, tuple(shape), tuple(strides))


def _rebuild_parameter(tensor: _Tensor, *_: Any) -> _Tensor:
    return tensor


class _WeightsOnlyUnpickler(pickle.Unpickler):
    """Adds each storage that it meets to `storages`."""

    def __init__(self, file: IO[bytes], path: Path, storages: dict[str, _Storage]) -> None:
        super().__init__(file, encoding="utf-8")
        self._path = path
        self._storages = storages

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                # A pickle can set attributes on what it is given, so it gets a function of its own.
                return lambda *arguments: _rebuild_tensor(*arguments)
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda *arguments: _rebuild_parameter(*arguments)
            case "torch" | "torch.cuda", _ if name in _STORAGE_CLASSES:
                return _STORAGE_CLASSES[name]
        raise CheckpointError(
            f"{self._path} holds more than plain weights: loading it would run {module}.{name}, and no code from a "
            "checkpoint is ever run. Save the model as safetensors"
        )

    def persistent_load(self, saved: Any) -> _Storage:
        _tag, (dtype, item_size), key, _device, elements, *_ = saved
        return self._storages.setdefault(key, _Storage(key, dtype, item_size, elements))


def read_bin_file(path: Path) -> dict[str, StoredTensor]:
    contents = _read_contents(path)
    tensors = {}
    for name, tensor in _named_tensors(contents.saved, prefix=""):
        storage = tensor.storage
        storage_start = contents.storage_starts[storage.key]
        offset = storage_start + tensor.offset * storage.item_size
        stored = StoredTensor(path, storage.dtype, tensor.shape, tensor.strides, offset)
        reaches_before = min((tensor.offset, *tensor.strides)) < 0
        reaches_past = 0 not in tensor.shape and tensor.offset + stored.span > storage.elements
        if reaches_before or reaches_past:
            raise ValueError(f"{name} lies outside its storage")
        require_size(path, storage_start + storage.size)
        tensors[name] = stored
    return tensors


def _read_contents(path: Path) -> _Contents:
    with path.open("rb") as file:
        is_zip = file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
        file.seek(0)
        try:
            return _read_zip(file, path) if is_zip else _read_legacy(file, path)
        except (zipfile.BadZipFile, EOFError, pickle.UnpicklingError, StopIteration) as error:
            raise CheckpointError(f"{path} is truncated or damaged ({error}); download it again") from None


def _read_zip(file: IO[bytes], path: Path) -> _Contents:
    """Since torch 1.6: a zip archive with one pickle, and one uncompressed member for each storage."""
    archive = zipfile.ZipFile(file)
    members = archive.namelist()
    pickle_name = next(name for name in members if name.endswith("/data.pkl"))
    root = pickle_name.removesuffix("data.pkl")
    storages: dict[str, _Storage] = {}
    saved = _WeightsOnlyUnpickler(archive.open(pickle_name), path, storages).load()
    if f"{root}byteorder" in members and archive.read(f"{root}byteorder") != b"little":
        raise ValueError("it is big-endian")
    starts = {}
    for key, storage in storages.items():
        member = archive.getinfo(f"{root}data/{key}")
        if member.compress_type != zipfile.ZIP_STORED or member.file_size < storage.size:
            raise ValueError("its tensors are compressed or cut short")
        file.seek(member.header_offset)
        name_bytes, extra_bytes = _ZIP_LOCAL_HEADER.unpack(file.read(_ZIP_LOCAL_HEADER.size))
        starts[key] = file.tell() + name_bytes + extra_bytes
    return _Contents(saved, starts)


def _read_legacy(file: IO[bytes], path: Path) -> _Contents:
    """Before torch 1.6: five pickles, then each storage after its length."""
    storages: dict[str, _Storage] = {}

    def next_pickle() -> Any:
        return _WeightsOnlyUnpickler(file, path, storages).load()

    if next_pickle() != _LEGACY_MAGIC:
        raise ValueError("no PyTorch header")
    next_pickle()  # the version of the format
    next_pickle()  # facts about the machine that saved it
    saved = next_pickle()
    keys_in_file_order = next_pickle()
    starts = {}
    position = file.tell()
    for key in keys_in_file_order:
        starts[key] = position + _LEGACY_LENGTH_BYTES
        position = starts[key] + storages[key].size
    return _Contents(saved, starts)


def _named_tensors(saved: Any, prefix: str) -> Iterator[tuple[str, _Tensor]]:
    """A state dict inside another dict gets that key as a prefix."""
    for key, value in saved.items():
        if isinstance(value, _Tensor):
            yield f"{prefix}{key}", value
        elif isinstance(value, dict) and prefix.count(".") < _MAX_NESTING:
            yield from _named_tensors(value, f"{prefix}{key}.")
