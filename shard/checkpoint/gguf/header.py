"""What the headers of a model's GGUF files say. Reading them is left to `reader.py`, which a shard need not import."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from shard.checkpoint.errors import CheckpointError

PEEK_BYTES = 256
# The key, the number that says "a string", the string's length, and what follows.
_ARCHITECTURE = re.compile(rb"GGUF.{28}general\.architecture\x08\0{3}(?P<length>.)\0{7}(?P<rest>.*)", re.DOTALL)


class GgufTensor(NamedTuple):
    kind: str  # ggml's name for its type, such as F16 or Q4_K
    shape: tuple[int, ...]  # in torch's order, so that a matrix is [outputs, inputs]
    part: int  # the index of its file
    offset: int  # in bytes, from the start of that file


class Metadata:
    """Typed access to the keys that start with `prefix`. A key without a default is required."""

    def __init__(self, path: Path, values: Mapping[str, Any], prefix: str = "") -> None:
        self.path = path
        self.values = values
        self._prefix = prefix

    def under(self, section: str) -> "Metadata":
        return Metadata(self.path, self.values, f"{self._prefix}{section}.")

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(self._prefix + key, default)

    def count(self, key: str, default: int | None = None) -> int:
        return int(self._checked(key, default, "a positive integer", lambda value: type(value) is int and value > 0))

    def number(self, key: str, default: float | None = None) -> float:
        def is_valid(value: Any) -> bool:
            return type(value) in (int, float) and 0 <= value < math.inf

        return float(self._checked(key, default, "a number that is not negative", is_valid))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._checked(key, default, "true or false", lambda value: type(value) is bool))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._checked(key, default, "a string", lambda value: type(value) is str))

    def array(self, key: str, item_type: type, default: list[Any] | None = None) -> list[Any]:
        def is_valid(value: Any) -> bool:
            return type(value) is list and all(type(item) is item_type for item in value[:1])

        items: list[Any] = self._checked(key, default, f"an array of {item_type.__name__}", is_valid)
        return items

    def _checked(self, key: str, default: Any, expected: str, is_valid: Callable[[Any], bool]) -> Any:
        value = self.get(key, default)
        if value is None:
            raise CheckpointError(f"{self.path} lacks {self._prefix}{key}")
        if not is_valid(value):
            raise CheckpointError(f"{self.path} has {self._prefix}{key} = {value!r:.60}, which should be {expected}")
        return value


@dataclass(frozen=True)
class Header:
    files: tuple[Path, ...]
    metadata: Metadata  # of the first file
    tensors: dict[str, GgufTensor]  # of all files


def peek_architecture(start: bytes) -> str:
    """From the first bytes of a file, where writers put it. It is "" if they have not."""
    found = _ARCHITECTURE.match(start)
    return found["rest"][: ord(found["length"])].decode(errors="replace") if found else ""
