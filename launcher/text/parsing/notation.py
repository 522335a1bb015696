"""Turns one value into JSON while it streams. It may be JSON already, a Python literal, or have marked strings."""

import json

from launcher.text.parsing.cursor import Cursor, Emit, Expression, Parse
from launcher.text.schemas.branches import KEY

LITERALS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}

_LEXEMES = (
    r"(?P<open>[{\[])",
    r"(?P<close>[}\]])",
    "(?P<quote>[\"'])",
    f"(?P<literal>{'|'.join(LITERALS)})",
    r"(?P<number>[0-9-])",
    r"(?P<filler>[,: \t\r\n])",
)
_ESCAPE = r"""\\(?:(?P<valid>["\\/bfnrtu])|(?P<apostrophe>')|)"""
_IN_A_STRING = {quote: Expression(f"(?P<end>{quote})|{_ESCAPE}") for quote in "\"'"}
_END_OF_NUMBER = Expression(r"[^0-9.eE+-]")


class Notation:
    def __init__(self, marked_quote: str = "") -> None:
        """`marked_quote` is the regular expression for the marker around strings, if the syntax has one."""
        marked = [f"(?P<marked>{marked_quote})", f"(?P<key>{KEY})(?P<ahead> ?:)"] if marked_quote else []
        self.lexeme = Expression("|".join([*marked, *_LEXEMES]))
        self.marked_quote = Expression(marked_quote)


class JsonWriter:
    """Reads from the cursor, and emits JSON."""

    def __init__(self, cursor: Cursor, notation: Notation, spelling: dict[int, str], emit: Emit) -> None:
        self.cursor = cursor
        self.emit = emit
        self.spelling = spelling
        self._notation = notation

    def emit_escaped(self, marked_text: str) -> None:
        """For the inside of a string."""
        self.emit(json.dumps(marked_text.translate(self.spelling), ensure_ascii=False)[1:-1])

    def read_value(self) -> Parse[bool]:
        """Returns whether the value was whole. JSON passes through as it is."""
        cursor = self.cursor
        depth = 0
        while match := (yield from cursor.take(self._notation.lexeme)):
            kind = "key" if match.lastgroup == "ahead" else str(match.lastgroup)
            text = match[kind]
            if kind in ("quote", "marked"):
                self.emit('"')
                if not (yield from self._read_string(text, is_marked=kind == "marked")):
                    return False
                self.emit('"')
            elif kind == "key":
                self.emit(json.dumps(text, ensure_ascii=False))
            else:
                self.emit(LITERALS.get(text, text))
            if kind == "number":
                yield from cursor.find(_END_OF_NUMBER, self.emit)
            elif kind == "open":
                depth += 1
            elif kind == "close":
                depth -= 1
            if depth <= 0 and kind != "filler":
                return True
        return False

    def _read_string(self, quote: str, *, is_marked: bool) -> Parse[bool]:
        if is_marked:
            return bool((yield from self.cursor.until(self._notation.marked_quote, self.emit_escaped)))
        while match := (yield from self.cursor.until(_IN_A_STRING[quote], self.emit_escaped)):
            if match["end"]:
                return True
            if match["valid"]:
                self.emit(match[0])
            else:
                self.emit_escaped(match["apostrophe"] or match[0])
        return False
