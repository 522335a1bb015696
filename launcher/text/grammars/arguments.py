"""The grammar of one function's arguments.

What a syntax cannot hold to the schema is written as JSON, which every parser here takes in its place.
"""

import json
from collections.abc import Callable, Collection
from typing import Any

from launcher.text.grammar import ANY_TEXT, json_rule
from launcher.text.grammars.lark import Lark, any_of, quoted
from launcher.text.schemas.branches import Branch, Members, SchemaTree
from launcher.text.schemas.keywords import Schema
from launcher.text.schemas.strings import bare_string
from launcher.text.schemas.values import CONTAINERS, BareValue, bare_value
from launcher.text.syntax.calls import CallSyntax, KeyedArguments, MarkedArguments

_OTHER_KEY = r"/[a-zA-Z0-9_$@.\-]([a-zA-Z0-9_$@. \-]{0,62}[a-zA-Z0-9_$@.\-])?/"
_INTEGER = "-?(0|[1-9][0-9]*)"
_BARE_SCALARS = {
    "null": '"null"',
    "boolean": "/true|false/",
    "integer": f"/{_INTEGER}/",
    "number": rf"/{_INTEGER}(\.[0-9]+)?/",
}
_OPENS_A_CONTAINER = r"/\s*[\[{](?s:.*)/"
_MAX_DEPTH = 24  # below it values are JSON, so that a long chain of references cannot exhaust the stack


def arguments_rule(lark: Lark, syntax: CallSyntax, schema: Schema, tags: Collection[int]) -> str:
    """`tags` are the added tokens that a bare string may hold."""
    style = syntax.arguments
    tree = SchemaTree(schema)
    if isinstance(style, KeyedArguments) and (members := tree.arguments()):
        return _Keyed(lark, tree, style, tags).arguments(members)
    if isinstance(style, MarkedArguments) and tree.can_be_split:
        return _Marked(lark, tree, style, tags).value(schema, depth=0)
    return lark.rule(json_rule(schema))


def _in_any_order(lark: Lark, members: Members, member: Callable[[str, Any], str], separator: str) -> str:
    """`member` takes a key's expression and a schema. The rules' parameter has a bit for each key that is written."""
    listed = members.required | members.optional
    has_others = members.others is not False
    if not listed and not has_others:
        return ""
    if not listed:
        other = member(lark.lexeme(_OTHER_KEY), members.others)
        return f"({other} ({separator} {other})*)?"
    one = lark.new_name()
    more = lark.new_name()
    choices = [
        f"{member(quoted(key), schema)} {more}::set_bit({bit}) %if bit_clear({bit})"
        for bit, (key, schema) in enumerate(listed.items())
    ]
    if has_others:
        other_key = lark.lexeme(" & ".join([_OTHER_KEY, *(f"~{quoted(key)}" for key in listed)]))
        choices.append(f"{member(other_key, members.others)} {more}::_")
    lark.define(f"{one}::_", " | ".join(choices))
    if_complete = f" %if is_ones([0:{len(members.required)}])" if members.required else ""
    if_any_is_left = "" if has_others else f" %if not(is_ones([0:{len(listed)}]))"
    lark.define(f"{more}::_", f'""{if_complete} | {separator} {one}::_{if_any_is_left}')
    return lark.rule(f"{one}::0x0") + ("" if members.required else "?")


class _Keyed:
    def __init__(self, lark: Lark, tree: SchemaTree, style: KeyedArguments, tags: Collection[int]) -> None:
        self._lark = lark
        self._tree = tree
        self._style = style
        self._tags = tags
        self._closer = style.padding + style.closer

    def arguments(self, members: Members) -> str:
        return _in_any_order(self._lark, members, self._member, self._lark.pattern(self._style.separator))

    def _member(self, key: str, schema: Any) -> str:
        lark = self._lark
        style = self._style
        padding = lark.exactly(style.padding)
        json_key = lark.pattern(style.json_key or style.key, key)
        value = bare_value(self._tree, schema) if style.closer else None
        if value is None:
            return lark.rule(f"{json_key} {padding} {self._json(schema)}")

        if style.json_key:
            in_json = value.others
            value = value._replace(others=[])
        else:
            in_json = [branch for branch in value.others if branch.type in CONTAINERS]
        options = [f"{lark.pattern(style.key, key)} {padding} {self._bare(value)}"]
        if in_json:
            options.append(f"{json_key} {padding} {self._json({'anyOf': [branch.schema for branch in in_json]})}")
        return lark.rule(" | ".join(options))

    def _json(self, schema: Any) -> str:
        lark = self._lark
        options = [lark.rule(json_rule(self._tree.alone(schema)))]
        if Branch("boolean", {}) in (self._tree.branches(schema) or ()):
            options += [lark.exactly("True"), lark.exactly("False")]  # as templates write them
        return f"{any_of(options)} {lark.exactly(lark.marks.mark(self._closer))}"

    def _bare(self, value: BareValue) -> str:
        containers = [branch for branch in value.others if branch.type in CONTAINERS]
        # Text that reads as JSON is taken as JSON, so it would have to fit that part of the schema.
        no_container = f" & ~{_OPENS_A_CONTAINER}" if any(branch.keywords for branch in containers) else ""
        if value.strings == f"({ANY_TEXT})":
            return self._lark.text(self._closer, self._tags, start=ANY_TEXT + no_container)
        scalars = [_BARE_SCALARS[branch.type] for branch in value.others if branch.type not in CONTAINERS]
        return self._lark.ending_with(self._closer, f"({any_of([value.strings, *scalars])}{no_container})")


class _Marked:
    def __init__(self, lark: Lark, tree: SchemaTree, style: MarkedArguments, tags: Collection[int]) -> None:
        self._lark = lark
        self._tree = tree
        self._quote = style.quote
        self._tags = tags
        self._rules: dict[str, str] = {}  # by a schema's text, since it may hold itself

    def value(self, schema: Any, depth: int) -> str:
        text = json.dumps(schema)
        if text not in self._rules:
            branches = self._tree.branches(schema) if depth < _MAX_DEPTH else None
            if not branches:
                return self._json(schema)
            self._rules[text] = self._lark.new_name()
            options = [self._branch(branch, depth + 1) or self._json(branch.schema) for branch in branches]
            self._lark.define(self._rules[text], " | ".join(options))
        return self._rules[text]

    def _branch(self, branch: Branch, depth: int) -> str | None:
        if branch.type == "string":
            return self._string(branch.keywords)
        if branch.type == "array" and branch.keywords.keys() <= {"items", "minItems", "maxItems"}:
            return self._array(branch.keywords, depth)
        if branch.type == "object" and (members := self._tree.members(branch)):

            def member(key: str, schema: Any) -> str:
                return f'{key} ":" {self.value(schema, depth)}'

            inside = _in_any_order(self._lark, members, member, separator='","')
            return f'"{{" {inside} "}}"'
        return None

    def _string(self, keywords: Schema) -> str | None:
        lark = self._lark
        expression = bare_string(keywords)
        if expression is None:
            return None
        rest = lark.ending_with(self._quote, expression) if keywords else lark.text(self._quote, self._tags)
        return f"{lark.exactly(lark.marks.mark(self._quote))} {rest}"

    def _array(self, keywords: Schema, depth: int) -> str | None:
        items = keywords.get("items", True)
        least = int(keywords.get("minItems", 0))
        most = keywords.get("maxItems")
        if items is False or isinstance(items, list) or most == 0:
            return None
        item = self.value(items, depth)
        least_further = max(least - 1, 0)
        most_further = "" if most is None else int(most) - 1
        further = "" if most == 1 else f'("," {item}){{{least_further},{most_further}}}'
        optional = "" if least else "?"
        return f'"[" ({item} {further}){optional} "]"'

    def _json(self, schema: Any) -> str:
        return self._lark.rule(json_rule(self._tree.alone(schema)))
