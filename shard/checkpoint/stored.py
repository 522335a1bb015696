"""Where a tensor lies in a file."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path

from shard.checkpoint.errors import CheckpointError

FLOAT_TYPES = ("bfloat16", "float16", "float32", "float64")  # those of a tensor that is not quantised
# The bytes per element of each type that can be loaded, by torch's name for it.
ITEM_SIZES = {
    "bfloat16": 2,
    "float16": 2,
    "float32": 4,
    "float64": 8,
    "float8_e4m3fn": 1,
    "int8": 1,
    "uint8": 1,
    "int32": 4,
    "int64": 8,
}
SAMPLE_BYTES = 4096


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    dtype: str  # a key of ITEM_SIZES, or the file's own word for any other type
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    offset: int  # in bytes, from the start of the file

    @property
    def span(self) -> int:
        """The number of elements from the first to the last, with any that the strides skip."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def size(self) -> int:
        """In bytes, of a type that can be loaded."""
        return prod(self.shape) * ITEM_SIZES[self.dtype]

    def read_start(self, most_bytes: int = SAMPLE_BYTES) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return file.read(min(most_bytes, self.span * ITEM_SIZES.get(self.dtype, 1)))


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def require_size(path: Path, needed: int) -> None:
    size = path.stat().st_size
    if size < needed:
        raise CheckpointError(f"{path} is truncated: it has {size:,} of {needed:,} bytes; download it again")
