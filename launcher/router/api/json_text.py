"""JSON that is written as its values come, so that a long answer is never serialised all at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic_core import to_json


class JsonText(NamedTuple):
    """A value that is JSON already."""

    text: bytes


class JsonArray:
    def __init__(self, values: Sequence[Any] = ()) -> None:
        # Each element has a comma before it.
        self._text = bytearray(b"," + to_json(list(values))[1:-1]) if values else bytearray()

    def __bool__(self) -> bool:
        return bool(self._text)

    @property
    def size(self) -> int:
        return len(self._text)

    def append(self, value: Any) -> None:
        self._text += b","
        self._text += to_json(value)

    def parts(self) -> list[bytes | memoryview]:
        return [b"[", memoryview(self._text)[1:], b"]"]


def json_with_arrays(value: Any) -> bytes:
    """Takes a value that may have a `JsonArray` or a `JsonText` anywhere in its dicts and lists."""
    return b"".join(_parts(value))


def _parts(value: Any) -> list[bytes | memoryview]:
    if isinstance(value, JsonArray):
        return value.parts()
    if isinstance(value, JsonText):
        return [value.text]
    if not value or not isinstance(value, dict | list):
        return [to_json(value)]
    parts: list[bytes | memoryview] = []
    if isinstance(value, dict):
        for key, member in value.items():
            parts += [b",", to_json(key), b":", *_parts(member)]
        return [b"{", *parts[1:], b"}"]
    for element in value:
        parts += [b",", *_parts(element)]
    return [b"[", *parts[1:], b"]"]
