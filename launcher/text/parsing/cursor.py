"""Matches regular expressions against text that is still coming."""

from collections.abc import Callable, Generator
from typing import TypeVar

import regex

_Result = TypeVar("_Result")
Parse = Generator[None, None, _Result]
"""It yields when it needs more text."""

Match = regex.Match[str]
Emit = Callable[[str], None]


class Expression:
    """It must match only bounded text. A group named `ahead` is looked at, and not consumed."""

    def __init__(self, source: str) -> None:
        self.whole = regex.compile(source, regex.DOTALL)
        # This never matches. It matches in part if, and only if, some way through it runs into the end of the text.
        self.undecided = regex.compile(f"(?:{source})(?!)", regex.DOTALL)


class Cursor:
    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._has_ended = False

    def feed(self, text: str, *, last: bool) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0
        self._has_ended = last

    def peek(self, expression: Expression) -> Parse[Match | None]:
        while not self._has_ended and expression.undecided.match(self._text, self._position, partial=True):
            yield
        return expression.whole.match(self._text, self._position)

    def take(self, expression: Expression) -> Parse[Match | None]:
        match = yield from self.peek(expression)
        if match:
            self.consume(match)
        return match

    def consume(self, match: Match) -> str:
        """Takes what `peek` or `find` has just given."""
        looked_ahead = match.groupdict().get("ahead") is not None
        self._position = match.start("ahead") if looked_ahead else match.end()
        return self._text[match.start() : self._position]

    def take_character(self) -> str:
        """Gives "" if there is none yet."""
        character = self._text[self._position : self._position + 1]
        self._position += len(character)
        return character

    def find(self, expression: Expression, emit: Emit) -> Parse[Match | None]:
        """Emits and consumes the text before the next match, or all that there will be."""
        while True:
            text = self._text
            match = expression.whole.search(text, self._position)
            undecided = None if self._has_ended else expression.undecided.search(text, self._position, partial=True)
            certain = undecided.start() if undecided else len(text)
            if match and match.start() >= certain:
                match = None
            end = match.start() if match else certain
            if end > self._position:
                emit(text[self._position : end])
                self._position = end
            if match or self._has_ended:
                return match
            yield

    def until(self, expression: Expression, emit: Emit) -> Parse[Match | None]:
        """As `find`, but it consumes the match too."""
        match = yield from self.find(expression, emit)
        if match:
            self.consume(match)
        return match
