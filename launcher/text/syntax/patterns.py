"""The small language in which a syntax is described.

A pattern is text, a slot, a choice, or a tuple of patterns that follow each other. Models are loose with white space,
so a grammar lets them leave out any newline of a pattern, and a parser takes any white space where a pattern has some,
and between its parts.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto


class Slot(Enum):
    NAME = auto()  # of a function
    KEY = auto()  # of an argument
    WORD = auto()  # an id that the model makes up
    NUMBER = auto()


@dataclass(frozen=True)
class Either:
    options: "tuple[Pattern, ...]"  # the first is the one that templates write
    tolerated: "tuple[Pattern, ...]" = ()  # a parser takes these too, but no grammar offers them


Pattern = str | Slot | Either | tuple["Pattern", ...]


@dataclass(frozen=True)
class Tag:
    """What ends free text. Once a model has written the trigger, letter for letter, it is held to the rest."""

    trigger: str
    rest: Pattern = ""
    anywhere: bool = True  # if not, it counts only where no text stands before it

    @property
    def pattern(self) -> Pattern:
        return (self.trigger, self.rest)


def either(*options: Pattern, tolerated: tuple[Pattern, ...] = ()) -> Either:
    return Either(options, tolerated)


def tolerating(pattern: Pattern) -> Either:
    return Either(("",), (pattern,))


def literals(pattern: Pattern) -> Iterator[str]:
    if isinstance(pattern, str):
        yield pattern
    elif isinstance(pattern, Either):
        yield from literals(pattern.options + pattern.tolerated)
    elif isinstance(pattern, tuple):
        for part in pattern:
            yield from literals(part)


def write(pattern: Pattern, name: str = "", number: int = 0) -> str:
    """The pattern's usual text. `name` is that of the function or the argument."""
    if isinstance(pattern, str):
        return pattern
    if isinstance(pattern, Either):
        return write(pattern.options[0], name, number)
    if isinstance(pattern, tuple):
        return "".join(write(part, name, number) for part in pattern)
    if pattern is Slot.WORD:
        return f"{number:09}"
    return str(number) if pattern is Slot.NUMBER else name
