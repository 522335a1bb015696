"""Takes a schema apart, for the syntaxes that do not write arguments as JSON. It must be known to compile."""

import re
from typing import Any, NamedTuple

from launcher.text.schemas.keywords import (
    CONSTRAINTS,
    DEFINITIONS,
    KEYWORDS_BY_TYPE,
    TYPED_KEYWORDS,
    TYPES,
    Schema,
    references,
)

KEY = r"[\w$@.\-](?:[\w$@. \-]{0,126}[\w$@.\-])?"
"""The keys that can be written without quotes."""

_MAX_BRANCHES = 64
_MAX_NESTED_CHOICES = 8
_MAX_MEMBERS = 64  # llguidance has so many bits in which to remember the keys that have been written
_DEFINITION = re.compile(r"#/(?P<table>\$defs|definitions)/(?P<name>[^/~%]+)")
_TYPE_OF = {str: "string", type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array"}


class Branch(NamedTuple):
    """One of the things that a value may be."""

    type: str
    keywords: Schema  # those that constrain this type further

    @property
    def schema(self) -> Schema:
        return {"type": self.type, **self.keywords}


class Members(NamedTuple):
    """What an object may hold."""

    required: dict[str, Any]
    optional: dict[str, Any]
    others: Any  # the schema for any other key, or False


class SchemaTree:
    """A tool's schema. A method gives None for a part that only JSON can express."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        self.can_be_split = all(self._definition(reference) is not None for reference in references(root))

    def branches(self, schema: Any, depth: int = 0) -> list[Branch] | None:
        if schema is False:
            return []
        keywords = {} if schema is True else {key: schema[key] for key in schema if key in CONSTRAINTS}
        types = _as_list(keywords.pop("type", TYPES))
        if keywords.keys() <= TYPED_KEYWORDS:
            return [Branch(each, _applying_to(each, keywords)) for each in types]
        if len(keywords) > 1 or depth > _MAX_NESTED_CHOICES:
            return None
        ((keyword, value),) = keywords.items()
        found: list[Branch] | None
        if keyword in ("enum", "const"):
            found = _constants(value if keyword == "enum" else [value])
        elif keyword == "$ref":
            found = self.branches(self._definition(value), depth + 1)
        elif keyword in ("anyOf", "oneOf") or (keyword == "allOf" and len(value) == 1):
            found = self._branches_of_any(value, depth + 1)
        else:
            return None
        return None if found is None else _narrowed(found, types)

    def members(self, branch: Branch) -> Members | None:
        keywords = branch.keywords
        if not keywords.keys() <= {"properties", "required", "additionalProperties"}:
            return None
        properties = {key: each for key, each in keywords.get("properties", {}).items() if each is not False}
        # A key that nobody has listed is allowed, but is far likelier a slip than something that the tool can use.
        others = keywords.get("additionalProperties", not keywords.get("properties"))
        unlisted = keywords.get("additionalProperties", True)
        required = {key: properties.get(key, unlisted) for key in keywords.get("required", ())}
        optional = {key: each for key, each in properties.items() if key not in required}
        keys = [*required, *optional]
        if len(keys) > _MAX_MEMBERS or not all(re.fullmatch(KEY, key) for key in keys):
            return None
        return Members(required, optional, others)

    def arguments(self) -> Members | None:
        branches = self.branches(self.root) if self.can_be_split else None
        return self.members(branches[0]) if branches and len(branches) == 1 else None

    def alone(self, schema: Any) -> Schema:
        """A part of the tree, with the definitions that it needs in order to stand by itself."""
        whole = dict(schema) if isinstance(schema, dict) else {"allOf": [schema]}
        tables: dict[str, Schema] = {}
        unseen = references(whole)
        while unseen:
            reference = unseen.pop()
            _, table, name = reference.split("/")
            if name not in tables.setdefault(table, {}):
                tables[table][name] = self._definition(reference)
                unseen += references(tables[table][name])
        return {**{key: whole[key] for key in whole if key not in DEFINITIONS}, **tables}

    def _definition(self, reference: str) -> Any:
        match = _DEFINITION.fullmatch(reference)
        table = self.root.get(match["table"]) if match else None
        return table.get(match["name"]) if match and isinstance(table, dict) else None

    def _branches_of_any(self, schemas: list[Any], depth: int) -> list[Branch] | None:
        found: list[Branch] = []
        for schema in schemas:
            more = self.branches(schema, depth)
            if more is None or len(found) + len(more) > _MAX_BRANCHES:
                return None
            found += more
        return found


def _as_list(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else list(value)


def _applying_to(type_name: str, keywords: Schema) -> Schema:
    return {key: value for key, value in keywords.items() if key in KEYWORDS_BY_TYPE[type_name]}


def _constants(values: list[Any]) -> list[Branch]:
    by_type: dict[str, list[Any]] = {}
    for value in values:
        by_type.setdefault(_TYPE_OF.get(type(value), "object"), []).append(value)
    return [Branch(name, {} if name == "null" else {"enum": each}) for name, each in by_type.items()]


def _narrowed(branches: list[Branch], types: list[str]) -> list[Branch]:
    """Every integer is a number too."""
    kept = []
    for branch in branches:
        if branch.type in types or (branch.type == "integer" and "number" in types):
            kept.append(branch)
        elif branch.type == "number" and "integer" in types:
            kept.append(branch._replace(type="integer"))
    return kept
