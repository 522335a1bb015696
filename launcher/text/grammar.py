"""Constraints on an answer, in llguidance's Lark syntax."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from shard.grammar_compiler import first_line

MAX_CHARACTERS = 100_000
# With a choice of white space, a small model can fill its whole answer with it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ESCAPES = {"/": "\\x2F", "\n": "\\n", "\r": "\\r"}


class GrammarError(Exception):
    pass


@dataclass(frozen=True)
class Format:
    field: str  # of the request, for messages
    definition: Mapping[str, Any] | str  # a JSON schema, or a regular expression

    @property
    def rule(self) -> str:
        if isinstance(self.definition, str):
            return f"/{_between_slashes(self.definition)}/"
        return json_rule(self.definition)


def json_rule(schema: Mapping[str, Any]) -> str:
    try:
        return f"%json {json.dumps({**schema, 'x-guidance': _LAYOUT}, allow_nan=False, ensure_ascii=False)}"
    except ValueError:
        raise GrammarError("it holds a number that is not finite") from None


def _between_slashes(pattern: str) -> str:
    escaped, characters = [], iter(pattern)
    for character in characters:
        if character == "\\":
            if not (character := next(characters, "")):
                raise GrammarError("it ends with a lone backslash")
            escaped.append(_ESCAPES.get(character, "\\" + character))
        else:
            escaped.append(_ESCAPES.get(character, character))
    return f"(?:{''.join(escaped)})"


@cache
def _bytes_as_tokens() -> LLTokenizer:
    return LLTokenizer("byte")


def check(grammar: str) -> None:
    """Compiles it, without the GIL. Call it on one of `compiler_threads`."""
    if error := LLMatcher(_bytes_as_tokens(), grammar, log_level=0).get_error():
        raise GrammarError(first_line(error))
