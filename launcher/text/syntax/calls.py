"""What describes a syntax of tool calls. `catalog` has the entries."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from launcher.text.syntax.patterns import Pattern, Tag, write


@dataclass(frozen=True)
class JsonArguments:
    """One JSON object."""


@dataclass(frozen=True)
class MarkedArguments:
    """One object, like JSON but with bare keys, and with strings that stand unescaped between two markers."""

    quote: str


@dataclass(frozen=True)
class KeyedArguments:
    """A key and a value for each. A string stands as it is, so only the schema tells 7 from "7"."""

    key: Pattern
    closer: str = ""  # of a value; without one, every value is a literal, as in Python
    separator: Pattern = ""
    padding: str = ""  # on both sides of a value, and no part of it
    json_key: Pattern | None = None  # for a syntax that says itself which values are not strings


class IdStyle(Enum):
    PREFIXED = auto()  # as OpenAI's
    NINE_CHARACTERS = auto()  # Mistral's templates refuse any other
    NAME_AND_COUNT = auto()  # Kimi's templates write the id in place of the name


@dataclass(frozen=True)
class CallSyntax:
    """Calls read: opener, head, arguments, tail, then any more of between, head, arguments, tail, and the closer."""

    name: str
    openers: tuple[Tag, ...]  # the first is the one that templates write
    head: Pattern
    arguments: JsonArguments | MarkedArguments | KeyedArguments = JsonArguments()
    tail: Pattern = ""
    between: Pattern | None = None  # None if an answer has only one call
    closer: Pattern = ""
    ids: IdStyle = IdStyle.PREFIXED
    hints: tuple[str, ...] = ()  # these tell it in a template, or a vocabulary, if the template cannot write a call

    @property
    def patterns(self) -> Pattern:
        inner: Pattern = ""
        if isinstance(self.arguments, MarkedArguments):
            inner = self.arguments.quote
        elif isinstance(self.arguments, KeyedArguments):
            inner = (self.arguments.key, self.arguments.json_key or "", self.arguments.closer)
        openers = tuple(opener.pattern for opener in self.openers)
        return (openers, self.head, inner, self.tail, self.between or "", self.closer)

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Each call has a name and arguments."""
        texts = [
            write(self.head, call["name"], number) + self._write_arguments(call["arguments"]) + write(self.tail)
            for number, call in enumerate(calls)
        ]
        opener = write(self.openers[0].pattern)
        closer = write(self.closer)
        between = f"{closer}\n{opener}" if self.between is None else write(self.between)
        return opener + between.join(texts) + closer

    def _write_arguments(self, values: Any) -> str:
        style = self.arguments
        if not isinstance(style, KeyedArguments) or not isinstance(values, dict):
            return json.dumps(values, ensure_ascii=False)
        pairs = []
        for name, value in values.items():
            is_bare = isinstance(value, str) and style.closer
            key = style.key if is_bare else style.json_key or style.key
            text = value if is_bare else json.dumps(value, ensure_ascii=False)
            pairs.append(write(key, name) + style.padding + text + style.padding + style.closer)
        return write(style.separator).join(pairs)
