"""Reads the format that a client asks for, and builds the grammar that a request's format and tools come to."""

import json
import reprlib
from functools import cache, partial
from typing import Any

from launcher.router.requests.errors import invalid
from launcher.router.requests.request import Request
from launcher.router.requests.validation import parse_json
from launcher.text import grammar
from launcher.text.call_grammar import call_grammar
from launcher.text.codec import Codec
from launcher.text.grammar import Format
from shard.grammar_compiler import compiler_threads

compiler_thread = cache(partial(compiler_threads, 1))


def schema_format(field: str, schema: Any) -> Format:
    """Takes a JSON schema, or its text."""
    if isinstance(schema, str):
        schema = parse_json(schema.encode(), field)
    if not isinstance(schema, dict):
        raise invalid(field, f"needs a JSON schema, which is an object, got {reprlib.repr(schema)}")
    return Format(field, schema)


def regex_format(field: str, pattern: Any) -> Format:
    if not isinstance(pattern, str):
        raise invalid(field, f"needs a regular expression, which is a string, got {reprlib.repr(pattern)}")
    return Format(field, pattern)


def grammar_for(request: Request, codec: Codec, *, has_end_token: bool) -> str:
    """A grammar that is known to compile, or "" if the request constrains nothing."""
    if request.offered_tools:
        field = "tools"
    elif request.format:
        field = request.format.field
    else:
        return ""
    if request.parameters.ignore_eos or request.parameters.min_tokens:
        raise invalid(field, "decides where the answer ends, so it cannot be combined with ignore_eos or min_tokens")
    if not has_end_token:
        raise invalid(field, "needs an end token, and this model has none")
    try:
        return compiler_thread().submit(build_grammar, request, codec).result()
    except grammar.GrammarError as error:
        raise invalid(field, f"cannot be enforced: {error}") from None


def build_grammar(request: Request, codec: Codec) -> str:
    answer_rule = request.format.rule if request.format else None
    tools = request.offered_tools
    if not tools:
        text = f"start: {answer_rule}"
        _check(text)
        return text

    def marker_rule(marker: str) -> str:
        if marker in codec.added_tokens:
            return f"<[{codec.added_tokens[marker]}]>"  # llguidance matches an added token only by its id
        return json.dumps(marker)

    # The check compiles for a vocabulary of bytes, so it gets a twin of the grammar that names no token ids.
    _check(call_grammar(codec.dialect, tools, answer_rule, marker_rule=json.dumps))
    tags_rule = " | ".join(map(marker_rule, _tags_in_free_text(codec)))
    return call_grammar(codec.dialect, tools, answer_rule, marker_rule, tags_rule)


def _check(text: str) -> None:
    if len(text) > grammar.MAX_CHARACTERS:
        raise grammar.GrammarError(f"it has {len(text)} characters, and the limit is {grammar.MAX_CHARACTERS}")
    grammar.check(text)


def _tags_in_free_text(codec: Codec) -> list[str]:
    """The added tokens, such as <think>, that a model may write outside a call."""
    markers = codec.dialect.markers
    return [
        text
        for text, token in codec.added_tokens.items()
        if text.startswith("<") and token not in codec.special_ids and text not in markers
    ]
