"""A format as config.json declares it, and how one module's tensors settle what that leaves open."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from shard.checkpoint.stored import SAMPLE_BYTES, StoredTensor
from shard.formats.base import PackedFormat
from shard.formats.slices import MatrixSlice

WORD_BITS = 32


@dataclass(frozen=True)
class StoredModule:
    """What the files hold of one matrix. A suffix, such as ".qweight", is what follows the module's name."""

    matrix: MatrixSlice
    look_up: Callable[[str], StoredTensor | None]  # by the name that the family gives a tensor

    def find(self, suffix: str) -> StoredTensor | None:
        return self.look_up(self.matrix.module + suffix)

    def read(self, suffix: str, most_bytes: int = SAMPLE_BYTES) -> bytes:
        """The first bytes of a tensor, or none if it is absent."""
        stored = self.find(suffix)
        return stored.read_start(most_bytes) if stored else b""


class DeclaredFormat(PackedFormat):
    def fitted(self, module: StoredModule) -> Self:
        """With the names, types and optional tensors that this module has, as far as the format allows them."""
        return self

    def inspected(self, module: StoredModule) -> Self:
        """With what only the contents tell. It is asked once shapes and types fit, and may raise CheckpointError."""
        return self


@dataclass(frozen=True)
class Quantization:
    """What config.json says. Its lists of modules are not here, since each module's tensors tell its format."""

    method: str
    formats: tuple[DeclaredFormat, ...]


def words_for(codes: int, bits: int) -> int:
    """The 32-bit words that so many codes fill."""
    return -(-codes * bits // WORD_BITS)


def count_groups(items: int, group: int) -> int:
    """The last may be short, and a group of 0 holds all."""
    return -(-items // group) if group else 1


def describe_groups(group: int) -> str:
    return f"in groups of {group}" if group else "by row"
