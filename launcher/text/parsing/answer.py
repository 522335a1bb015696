"""Splits a whole answer into its parts."""

import random
import string
from collections.abc import Mapping
from typing import NamedTuple

from launcher.text.parsing.arguments import read_arguments
from launcher.text.parsing.cursor import Cursor, Match, Parse
from launcher.text.parsing.expressions import Expressions
from launcher.text.parsing.notation import JsonWriter
from launcher.text.schemas.values import Readings
from launcher.text.syntax.calls import IdStyle
from launcher.text.syntax.frames import Start
from launcher.text.syntax.marks import END

_ID_CHARACTERS = string.ascii_letters + string.digits
_ID_LENGTH = 9


class Expectation(NamedTuple):
    """What a request says about the parts of its answer."""

    start: Start
    separates_reasoning: bool  # if not, reasoning is content, with its markers
    functions: Mapping[str, Readings] = {}  # those that may be called
    earlier_calls: int = 0  # in the conversation


class CallDelta(NamedTuple):
    number: int  # of the call within the answer, from 0
    id: str | None  # this and the name come once, with a call's start
    name: str | None
    arguments: str  # the next part of their JSON


class Parts(NamedTuple):
    """What has become certain."""

    reasoning: str
    text: str
    calls: list[CallDelta]  # one for each call at most
    is_reasoning: bool  # whether the text that was pushed belongs to the reasoning, or to its markers


class AnswerParser:
    """Whatever is no part of the syntax comes out as text, so nothing is lost."""

    def __init__(self, expressions: Expressions, expectation: Expectation, hidden: set[int], id_seed: str) -> None:
        """The markers that are `hidden` have no text in the content.

        The calls' ids follow from `id_seed`, so that an answer that is replayed has the same ones.
        """
        self.call_count = 0
        self._is_reasoning = expectation.start is Start.IN_REASONING
        self._expressions = expressions
        self._expectation = expectation
        self._id_seed = id_seed
        self._spelling = expressions.marks.spelling()
        self._content_spelling = expressions.marks.spelling(hidden)
        self._cursor = Cursor()
        self._reasoning = ""
        self._text = ""
        self._calls: list[CallDelta] = []
        self._parse = self._read_answer()

    def push(self, marked_text: str, *, last: bool) -> Parts:
        self._cursor.feed(marked_text + END if last else marked_text, last=last)
        was_reasoning = self._is_reasoning
        next(self._parse, None)
        parts = Parts(self._reasoning, self._text, self._calls, was_reasoning or self._is_reasoning)
        self._reasoning = ""
        self._text = ""
        self._calls = []
        return parts

    def _read_answer(self) -> Parse[None]:
        cursor = self._cursor
        expressions = self._expressions
        if self._is_reasoning:
            yield from self._read_reasoning()
        may_reason = self._expectation.start is Start.FREE
        is_in_text = False
        while True:
            match = None if is_in_text else (yield from cursor.peek(expressions.part))
            if match and match.groupdict().get("reasoning") and not may_reason:
                match = None
            if match is None:
                if self.call_count and (yield from cursor.peek(expressions.only_space_is_left)):
                    return
                match = yield from cursor.find(expressions.end_of_text, self._emit_text)
            if match is None:
                return
            is_in_text = yield from self._read_part(match)
            may_reason = expressions.has_framed_content

    def _read_part(self, match: Match) -> Parse[bool]:
        """Takes the start of a part, and as much as belongs to it. Returns whether text follows."""
        found = match.groupdict()
        if found.get("name"):
            if found["name"] not in self._expectation.functions:
                self._emit_text(self._cursor.take_character())
                return True
            yield from self._read_calls(match)
            return False
        self._emit_frame(self._cursor.consume(match))
        if found.get("reasoning"):
            yield from self._read_reasoning()
        return bool(found.get("content"))

    def _read_reasoning(self) -> Parse[None]:
        self._is_reasoning = True
        yield from self._skip_newlines()
        closer = yield from self._cursor.until(self._expressions.end_of_reasoning, self._emit_reasoning)
        if closer:
            self._emit_frame(closer[0])
            self._is_reasoning = False
            yield from self._skip_newlines()

    def _skip_newlines(self) -> Parse[None]:
        newlines = yield from self._cursor.take(self._expressions.newlines)
        self._emit_frame(newlines[0] if newlines else "")

    def _read_calls(self, head: Match | None) -> Parse[None]:
        cursor = self._cursor
        expressions = self._expressions
        functions = self._expectation.functions
        assert expressions.syntax
        writer = JsonWriter(cursor, expressions.arguments.notation, self._spelling, self._emit_arguments)
        while head and head["name"] in functions:
            name = head["name"]
            cursor.consume(head)
            self._calls.append(CallDelta(self.call_count, self._call_id(name, expressions.syntax.ids), name, ""))
            self.call_count += 1
            if not (yield from read_arguments(writer, expressions.syntax, expressions.arguments, functions[name])):
                return
            head = yield from cursor.peek(expressions.next_call)
        yield from cursor.take(expressions.end_of_calls)

    def _emit_text(self, marked_text: str) -> None:
        self._text += marked_text.translate(self._content_spelling)

    def _emit_frame(self, marked_text: str) -> None:
        if not self._expectation.separates_reasoning:
            self._emit_text(marked_text)

    def _emit_reasoning(self, marked_text: str) -> None:
        if self._expectation.separates_reasoning:
            self._reasoning += marked_text.translate(self._spelling)
        else:
            self._emit_text(marked_text)

    def _emit_arguments(self, text: str) -> None:
        if self._calls:
            latest = self._calls.pop()
            self._calls.append(latest._replace(arguments=latest.arguments + text))
        elif text:
            self._calls.append(CallDelta(self.call_count - 1, None, None, text))

    def _call_id(self, name: str, style: IdStyle) -> str:
        if style is IdStyle.NAME_AND_COUNT:
            return f"functions.{name}:{self._expectation.earlier_calls + self.call_count}"
        characters = nine_characters(f"{self._id_seed} {self.call_count}")
        return characters if style is IdStyle.NINE_CHARACTERS else f"call_{characters}"


def nine_characters(seed: str) -> str:
    return "".join(random.Random(seed).choices(_ID_CHARACTERS, k=_ID_LENGTH))
