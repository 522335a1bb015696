"""Reads the format that a client asks for, and builds the grammar that a request's format and tools come to."""

import json
import reprlib
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from llguidance.gbnf_to_lark import any_to_lark

from launcher.router.requests.errors import invalid
from launcher.router.requests.request import Request
from launcher.router.requests.validation import parse_json
from launcher.text import grammar
from launcher.text.codec import Codec
from launcher.text.grammar import Format, GrammarError, json_rule, regex_rule
from launcher.text.grammars.answer import Demands
from launcher.text.schemas.keywords import Schema
from launcher.text.schemas.relax import enforceable
from launcher.text.schemas.values import Readings, readings
from launcher.text.syntax.calls import JsonArguments, KeyedArguments
from launcher.text.syntax.frames import Start
from launcher.text.tools import Tools
from shard.grammar_compiler import compiler_threads, first_line

compiler_thread = cache(partial(compiler_threads, 1))
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_MAX_CHARACTERS_IN_ALL = 20 * grammar.MAX_CHARACTERS


class Constraint(NamedTuple):
    grammar: str = ""  # it is known to compile
    functions: Mapping[str, Readings] = {}  # those that may be called
    unenforced: tuple[str, ...] = ()  # for the log


def schema_format(field: str, schema: Any, *, strict: bool = True) -> Format:
    """Takes a JSON schema, or its text."""
    if isinstance(schema, str):
        schema = parse_json(schema.encode(), field)
    if not isinstance(schema, dict):
        raise invalid(field, f"needs a JSON schema, which is an object, got {reprlib.repr(schema)}")
    return Format(field, schema, strict)


def regex_format(field: str, pattern: Any) -> Format:
    if not isinstance(pattern, str):
        raise invalid(field, f"needs a regular expression, which is a string, got {reprlib.repr(pattern)}")
    return Format(field, pattern)


def choice_format(field: str, choices: list[str]) -> Format:
    return Format(field, "start: " + " | ".join(json.dumps(each) for each in choices), notation="grammar")


def constrain(request: Request, codec: Codec, start: Start, *, has_end_token: bool) -> Constraint:
    if request.offered_tools:
        field = "tools"
    elif request.format:
        field = request.format.field
    else:
        return Constraint()
    if request.parameters.ignore_eos or request.parameters.min_tokens:
        raise invalid(field, "decides where the answer ends, so it cannot be combined with ignore_eos or min_tokens")
    if not has_end_token:
        raise invalid(field, "needs an end token, and this model has none")
    try:
        return compiler_thread().submit(build_constraint, request, codec, start).result()
    except GrammarError as error:
        raise invalid(field, f"cannot be enforced: {error}") from None


def build_constraint(request: Request, codec: Codec, start: Start) -> Constraint:
    demands = Demands(start, _format_rule(request.format) if request.format else None)
    if tools := request.offered_tools:
        return _with_tools(demands, tools, codec)
    if not request.chat or start is Start.IN_CONTENT or codec.dialect.frame is None:
        return Constraint(f"start: {demands.format_rule}")
    return Constraint(codec.dialect.grammar(demands))


def _format_rule(answer_format: Format) -> str:
    definition = answer_format.definition
    try:
        if not isinstance(definition, str):
            return json_rule(enforceable(definition, strict=answer_format.strict).schema)
        rule = regex_rule(definition) if answer_format.notation == "regex" else _grammar_rule(definition)
        grammar.check(f"start: {rule}")
    except GrammarError as error:
        raise invalid(answer_format.field, f"cannot be enforced: {error}") from None
    return rule


def _grammar_rule(text: str) -> str:
    """Takes Lark or GBNF."""
    try:
        return f"%lark {{\n{any_to_lark(text)}\n}}"
    except Exception as error:  # the converter has no class of its own for them
        raise GrammarError(first_line(str(error))) from None


def _with_tools(demands: Demands, tools: Tools, codec: Codec) -> Constraint:
    schemas: dict[str, Schema] = {}
    unenforced: list[str] = []
    for function in tools.callable:
        name = function["name"]
        parameters = {**(function.get("parameters") or _NO_ARGUMENTS), "type": "object"}
        try:
            schemas[name], dropped = enforceable(parameters, strict=name in tools.strict)
        except GrammarError as error:
            raise invalid("tools", f"{name} is strict, but its schema cannot be enforced: {error}") from None
        unenforced += [f"{keyword} of the tool {name}" for keyword in dropped]

    dialect = codec.dialect
    demands = replace(demands, functions=schemas, must_call=tools.choice == "required", parallel=tools.parallel)
    try:
        text = _checked(codec, demands)
    except GrammarError:
        if isinstance(dialect.syntax.arguments, JsonArguments):
            raise
        in_json = [name for name, schema in schemas.items() if not _compiles_alone(codec, name, schema)]
        text = _checked(codec, replace(demands, in_json=in_json))
    is_keyed = isinstance(dialect.syntax.arguments, KeyedArguments)
    functions = {name: readings(schema) if is_keyed else Readings({}) for name, schema in schemas.items()}
    return Constraint(text, functions, tuple(unenforced))


def _compiles_alone(codec: Codec, name: str, schema: Schema) -> bool:
    try:
        _checked(codec, Demands(Start.PAST_REASONING, functions={name: schema}, must_call=True))
    except GrammarError:
        return False
    return True


def _checked(codec: Codec, demands: Demands) -> str:
    text = codec.dialect.grammar(demands)
    grammar.check(text, _MAX_CHARACTERS_IN_ALL)
    return text
