"""JSON Schema's keywords, and a walk over the schemas inside a schema."""

from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

TYPES = ("string", "null", "boolean", "integer", "number", "array", "object")
NUMBER_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
KEYWORDS_BY_TYPE = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "null": set(),
    "boolean": set(),
    "integer": NUMBER_KEYWORDS,
    "number": NUMBER_KEYWORDS,
    "array": {"items", "prefixItems", "additionalItems", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"},
}
TYPED_KEYWORDS = set().union(*KEYWORDS_BY_TYPE.values())
NEVER_ENFORCED = {
    *("not", "if", "then", "else", "uniqueItems", "contains", "minContains", "maxContains", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
}
CONSTRAINTS = TYPED_KEYWORDS | NEVER_ENFORCED | {"type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}
DEFINITIONS = ("$defs", "definitions")

_ANNOTATIONS = {"title", "description", "default", "examples", "$comment", "$schema", "deprecated"}
_HOLD_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf"}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", *DEFINITIONS}


def transform(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy in which every schema has been changed, the outer ones first."""
    if isinstance(schema, list):
        return [transform(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    changed = dict(change(schema))
    for keyword, value in changed.items():
        if keyword in _HOLD_SCHEMAS:
            changed[keyword] = transform(value, change)
        elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            changed[keyword] = {name: transform(each, change) for name, each in value.items()}
    return changed


def without_annotations(schema: Schema) -> Schema:
    """Descriptions are most of an agent's tools, and constrain nothing."""
    bare: Schema = transform(schema, lambda each: {key: each[key] for key in each if key not in _ANNOTATIONS})
    return bare


def references(schema: Any) -> list[str]:
    found = []

    def note(each: Schema) -> Schema:
        if "$ref" in each:
            found.append(str(each["$ref"]))
        return each

    transform(schema, note)
    return found
