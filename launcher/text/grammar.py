"""Constraints on an answer, in llguidance's Lark syntax."""

import json
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from llguidance import LLMatcher, LLTokenizer

from shard.grammar_compiler import first_line

MAX_CHARACTERS = 100_000  # of a format, and of one tool's schema
ANY_TEXT = "/(?s:.*)/"
_MAX_CPU_SECONDS = 10  # a shard compiles it again, and cannot be interrupted while it does
# With a choice of white space, a small model can fill its whole answer with it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# These cannot stand as they are between the slashes of a pattern.
_ESCAPES = {"/": "\\x2F", "\n": "\\n", "\r": "\\r"}
_TOKEN_IDS = re.compile(r"<\[\d[\d,-]*\]>")


class GrammarError(Exception):
    """Says why a constraint cannot be enforced."""


@dataclass(frozen=True)
class Format:
    """The form that a whole answer must have."""

    field: str  # where the request gave it, for error messages
    definition: Mapping[str, Any] | str  # a JSON schema, or text in the `notation`
    strict: bool = True  # if not, what cannot be enforced of a schema is left out
    notation: Literal["regex", "grammar"] = "regex"  # of a definition that is text; a grammar is in Lark or GBNF


def json_rule(schema: Mapping[str, Any]) -> str:
    with_layout = {**schema, "x-guidance": _LAYOUT}
    try:
        return "%json " + json.dumps(with_layout, allow_nan=False, ensure_ascii=False)
    except ValueError:
        raise GrammarError("it holds a number that is not finite") from None


def regex_rule(pattern: str) -> str:
    parts = []
    characters = iter(pattern)
    for character in characters:
        if character != "\\":
            parts.append(_ESCAPES.get(character, character))
            continue
        escaped = next(characters, None)
        if escaped is None:
            raise GrammarError("it ends with a lone backslash")
        parts.append(_ESCAPES.get(escaped, "\\" + escaped))
    return "/(?:" + "".join(parts) + ")/"


@cache
def _bytes_as_tokens() -> LLTokenizer:
    return LLTokenizer("byte")


def check(grammar: str, max_characters: int = MAX_CHARACTERS) -> None:
    """Compiles it. Call it on one of `compiler_threads`."""
    if len(grammar) > max_characters:
        raise GrammarError(f"it has {len(grammar)} characters, and the limit is {max_characters}")
    began = time.thread_time()
    for_bytes = _TOKEN_IDS.sub("<[1]>", grammar)  # the model's ids are beyond this vocabulary
    matcher = LLMatcher(_bytes_as_tokens(), for_bytes, log_level=0)
    if error := matcher.get_error():
        raise GrammarError(first_line(error))
    if time.thread_time() - began > _MAX_CPU_SECONDS:
        raise GrammarError(f"compiling it takes more than {_MAX_CPU_SECONDS} s of processor time")
