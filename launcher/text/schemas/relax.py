"""Finds as much of a schema as a grammar can enforce."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from launcher.text import grammar
from launcher.text.grammar import GrammarError, json_rule
from launcher.text.schemas.keywords import (
    CONSTRAINTS,
    DEFINITIONS,
    NEVER_ENFORCED,
    NUMBER_KEYWORDS,
    Schema,
    references,
    transform,
    without_annotations,
)

# Whether these can be enforced depends on their values: a pattern may look ahead, and a bound may be too large.
_TYPES_TO_TRY = {"pattern": ["string"], "format": ["string"], **{key: ["integer", "number"] for key in NUMBER_KEYWORDS}}
_SHAPE = {"type", "properties", "required", "additionalProperties", "items", "enum", "const", "anyOf", "$ref"}


class Enforced(NamedTuple):
    schema: Schema
    dropped: list[str]  # keywords


def enforceable(schema: Mapping[str, Any], *, strict: bool) -> Enforced:
    """If it is `strict`, a schema that cannot be enforced whole raises GrammarError. Call it where `check` may be."""
    whole = without_annotations(dict(schema))
    error = _compile_error(whole)
    if error is None:
        return Enforced(whole, [])
    if strict:
        raise error
    for is_kept in (_can_be_enforced, _gives_the_shape):
        relaxed = _keeping(whole, is_kept)
        if _compile_error(relaxed.schema) is None:
            return relaxed
    relaxed = _without_broken_properties(_keeping(whole, _can_be_enforced))
    if _compile_error(relaxed.schema) is None:
        return relaxed
    return Enforced({"type": "object"} if whole.get("type") == "object" else {}, ["the whole schema"])


def _without_broken_properties(enforced: Enforced) -> Enforced:
    """A property whose own schema is malformed may then have any value."""
    schema = enforced.schema
    if not isinstance(schema.get("properties"), dict):
        return enforced
    definitions = {key: schema[key] for key in DEFINITIONS if key in schema}
    properties = dict(schema["properties"])
    dropped = list(enforced.dropped)
    for name, own in schema["properties"].items():
        if _compile_error({"type": "array", "items": own, **(definitions if references(own) else {})}):
            properties[name] = {}
            dropped.append(f"properties.{name}")
    return Enforced({**schema, "properties": properties}, dropped)


def _keeping(schema: Schema, is_kept: Callable[[str, Any], bool]) -> Enforced:
    dropped = set()

    def relax(each: Schema) -> Schema:
        kept = {}
        for keyword, value in each.items():
            if keyword == "oneOf" and "anyOf" not in each:
                kept["anyOf"] = value
                dropped.add(keyword)
            elif keyword not in CONSTRAINTS or is_kept(keyword, value):
                kept[keyword] = value
            else:
                dropped.add(keyword)
        return kept

    relaxed = transform(schema, relax)
    return Enforced(relaxed, sorted(dropped))


def _can_be_enforced(keyword: str, value: Any) -> bool:
    if keyword in NEVER_ENFORCED:
        return False
    return all(_compile_error({"type": each, keyword: value}) is None for each in _TYPES_TO_TRY.get(keyword, ()))


def _gives_the_shape(keyword: str, _: Any) -> bool:
    return keyword in _SHAPE


def _compile_error(schema: Schema) -> GrammarError | None:
    try:
        grammar.check(f"start: {json_rule(schema)}")
    except GrammarError as error:
        return error
    return None
