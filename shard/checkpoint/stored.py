"""Where a tensor lies in a file."""

from dataclasses import dataclass
from pathlib import Path

from shard.checkpoint.errors import CheckpointError

# The bytes per element of each type that can be loaded.
ITEM_SIZES = {"bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}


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


def require_size(path: Path, needed: int) -> None:
    size = path.stat().st_size
    if size < needed:
        raise CheckpointError(f"{path} is truncated: it has {size:,} of {needed:,} bytes; download it again")
