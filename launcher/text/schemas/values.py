"""How each argument is written in a syntax that has no quotes. The grammar and the parser both follow this."""

from typing import Any, NamedTuple

from launcher.text.schemas.branches import Branch, SchemaTree
from launcher.text.schemas.keywords import TYPES, Schema
from launcher.text.schemas.strings import bare_string

CONTAINERS = ("array", "object")

Reading = frozenset[str]
"""The types that a value may have. With "string" among them it is bare text, unless it reads as one of the others."""

ONLY_JSON: Reading = frozenset()
_ANYTHING: Reading = frozenset(TYPES)


class BareValue(NamedTuple):
    strings: str  # the regular expression for those that it may be
    others: list[Branch]

    @property
    def reading(self) -> Reading:
        return frozenset({"string", *(branch.type for branch in self.others)})


class Readings(NamedTuple):
    """Those of one function's arguments."""

    by_key: dict[str, Reading]
    of_others: Reading = _ANYTHING


def bare_value(tree: SchemaTree, schema: Any) -> BareValue | None:
    """None if the value is to be JSON, with any string in quotes."""
    branches = tree.branches(schema) or []
    strings = [bare_string(branch.keywords) for branch in branches if branch.type == "string"]
    others = [branch for branch in branches if branch.type != "string"]
    # The text "3" would be read as a number, even if the schema takes it only as a string.
    has_limited_scalar = any(branch.keywords for branch in others if branch.type not in CONTAINERS)
    if not strings or None in strings or has_limited_scalar:
        return None
    return BareValue("(" + " | ".join(map(str, strings)) + ")", others)


def readings(schema: Schema) -> Readings:
    tree = SchemaTree(schema)
    members = tree.arguments()
    if members is None:
        return Readings({})

    def reading(each: Any) -> Reading:
        value = bare_value(tree, each)
        return value.reading if value else ONLY_JSON

    by_key = {key: reading(each) for key, each in (members.required | members.optional).items()}
    return Readings(by_key, reading(members.others) if members.others is not False else _ANYTHING)
