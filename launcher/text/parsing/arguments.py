"""Turns the arguments of one call into a JSON object while they stream."""

import json

import pydantic_core

from launcher.text.parsing.cursor import Expression, Parse
from launcher.text.parsing.expressions import SPACE, ArgumentExpressions
from launcher.text.parsing.notation import LITERALS, JsonWriter
from launcher.text.schemas.values import ONLY_JSON, Reading, Readings
from launcher.text.syntax.calls import CallSyntax, KeyedArguments

_OPENS_AN_OBJECT = Expression(SPACE + r"(?P<ahead>\{)")
_OPENS_JSON = Expression(SPACE + r"""(?P<ahead>[{\["])""")
_SPACE = Expression(SPACE)
_FIRST_WORD = Expression(
    SPACE + r"(?:(?P<null>null|None)|(?P<boolean>[tT]rue|[fF]alse)|(?P<number>[0-9-])|(?P<array>\[)|(?P<object>\{))"
)
_TYPE_NAMES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_NOT_TEXT: Reading = frozenset(_TYPE_NAMES.values())


def read_arguments(
    writer: JsonWriter, syntax: CallSyntax, expressions: ArgumentExpressions, readings: Readings
) -> Parse[bool]:
    """Returns whether they were whole."""
    if (yield from writer.cursor.take(_OPENS_AN_OBJECT)):
        return (yield from writer.read_value())
    assert isinstance(syntax.arguments, KeyedArguments), "any other head is taken only before a brace"
    return (yield from _KeyedReader(writer, syntax.arguments, expressions).read(readings))


class _KeyedReader:
    def __init__(self, writer: JsonWriter, style: KeyedArguments, expressions: ArgumentExpressions) -> None:
        self._writer = writer
        self._cursor = writer.cursor
        self._style = style
        self._expressions = expressions

    def read(self, readings: Readings) -> Parse[bool]:
        emit = self._writer.emit
        emit("{")
        separator = ""
        while match := (yield from self._cursor.take(self._expressions.next_key)):
            key = match["key"]
            if key is None:
                emit("}")
                return True
            emit(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            separator = ", "
            reading = readings.by_key.get(key, readings.of_others)
            if self._style.json_key:
                reading = ONLY_JSON if match["in_json"] else frozenset({"string"})
            if not (yield from self._read_value(reading)):
                return False
        return False

    def _read_value(self, reading: Reading) -> Parse[bool]:
        cursor = self._cursor
        expressions = self._expressions
        if not self._style.closer:
            yield from cursor.take(_SPACE)
            return (yield from self._writer.read_value())

        # A value that began on a line of its own ends only at the start of a line, so it can mention its closer.
        is_padded = yield from cursor.take(expressions.padding)
        closer = expressions.padded_closer if is_padded else expressions.closer
        if reading == ONLY_JSON:
            if not (yield from cursor.take(_OPENS_JSON)):
                return (yield from self._read_whole(closer, _NOT_TEXT))
            is_whole = yield from self._writer.read_value()
            yield from cursor.take(expressions.after_json)
            return is_whole
        if (yield from self._may_be_no_string(reading)):
            return (yield from self._read_whole(closer, reading))
        self._writer.emit('"')
        if not (yield from cursor.until(closer, self._writer.emit_escaped)):
            return False
        self._writer.emit('"')
        return True

    def _may_be_no_string(self, reading: Reading) -> Parse[bool]:
        if len(reading) == 1:
            return False
        word = yield from self._cursor.peek(_FIRST_WORD)
        kind = word.lastgroup if word else None
        return kind in reading or (kind == "number" and "integer" in reading)

    def _read_whole(self, closer: Expression, types: Reading) -> Parse[bool]:
        """For a value whose type is known only at its end."""
        parts: list[str] = []
        is_closed = yield from self._cursor.until(closer, parts.append)
        text = "".join(parts).translate(self._writer.spelling)
        as_json = LITERALS.get(text.strip(), text.strip())
        if not _is_json_of(as_json, types):
            as_json = json.dumps(text, ensure_ascii=False)
        self._writer.emit(as_json if is_closed else text)
        return bool(is_closed)


def _is_json_of(text: str, types: Reading) -> bool:
    try:
        type_name = _TYPE_NAMES.get(type(pydantic_core.from_json(text, allow_inf_nan=False)))
    except ValueError:
        return False
    return type_name in types or (type_name == "integer" and "number" in types)
