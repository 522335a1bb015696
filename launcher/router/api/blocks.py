"""An answer as blocks that follow each other, for the protocols that spell it so."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from pydantic_core import from_json

from launcher.router.answers.events import Delta

_BYTES_PER_PIECE = 70


class Kind(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


class Change(Enum):
    OPENED = auto()
    GREW = auto()  # by its last piece
    CLOSED = auto()


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


class Blocks:
    def __init__(self) -> None:
        self.all: list[Block] = []
        self.size = 0  # about how many bytes they take

    def add(self, delta: Delta) -> Iterator[tuple[Change, Block]]:
        """A block is closed when the next opens, or the answer ends. An answer with nothing in it has an empty text."""
        for call in delta.calls:
            if call.name is None:
                yield from self._grow(call.arguments)
        for kind, text in ((Kind.REASONING, delta.reasoning), (Kind.TEXT, delta.text)):
            if text and not (self.all and self.all[-1].kind is kind):
                yield from self._open(kind)
            yield from self._grow(text)
        for call in delta.calls:
            if call.name is not None:
                yield from self._open(Kind.CALL, str(call.id), call.name)
                yield from self._grow(call.arguments)
        if delta.finish:
            if not self.all:
                yield from self._open(Kind.TEXT)
            yield Change.CLOSED, self.all[-1]

    def _open(self, kind: Kind, call_id: str = "", name: str = "") -> Iterator[tuple[Change, Block]]:
        if self.all:
            yield Change.CLOSED, self.all[-1]
        self.all.append(Block(len(self.all), kind, call_id, name))
        yield Change.OPENED, self.all[-1]

    def _grow(self, text: str) -> Iterator[tuple[Change, Block]]:
        if text:
            self.all[-1].pieces.append(text)
            self.size += _BYTES_PER_PIECE
            yield Change.GREW, self.all[-1]


def arguments_of(block: Block, *, with_unfinished_string: bool = False) -> dict[str, Any]:
    """As much as there is of a call that was cut short."""
    try:
        return dict(from_json(block.text, allow_partial="trailing-strings" if with_unfinished_string else True))
    except ValueError:
        return {}


def has_whole_arguments(block: Block) -> bool:
    try:
        from_json(block.text)
    except ValueError:
        return False
    return True
