"""Splits a streamed answer into content and tool calls. The grammar has made sure of their form."""

import random
import string
from collections.abc import Iterable
from typing import NamedTuple

from launcher.text.stream import StopFilter
from launcher.text.tools import Dialect

_ID_CHARACTERS = string.ascii_letters + string.digits
_ID_LENGTH = 9


class CallDelta(NamedTuple):
    number: int  # of the call within the answer, from 0
    id: str | None  # this and the name come once, with a call's start
    name: str | None
    arguments: str  # the next part of their JSON


class CallParser:
    """An answer is content and then calls. The result does not depend on how its text is divided."""

    def __init__(self, dialect: Dialect, names: Iterable[str], id_seed: str) -> None:
        """The calls' ids follow from `id_seed`, so that an answer that is replayed has the same ones."""
        self._id_seed = id_seed
        self.call_count = 0
        self._dialect = dialect
        self._names_by_head = {dialect.call_head(name): name for name in names}
        self._opener_filter = StopFilter([dialect.opener])
        # At most one of these two becomes true, and then it stays so.
        self._in_calls = False
        self._is_all_content = False  # only in a dialect without an opener, where the answer's start decides
        self._arguments: _ObjectScanner | None = None  # set from the end of a call's head to that of its arguments
        self._unparsed = ""

    def push(self, text: str, *, last: bool) -> tuple[str, list[CallDelta]]:
        """Returns the content and the parts of calls that have become certain."""
        if self._in_calls:
            content = ""
            self._unparsed += text
        elif self._dialect.opener:
            content = self._content_before_opener(text, last)
        else:
            content = self._content_unless_a_call(text, last)
        deltas = self._parse_calls() if self._in_calls else []
        return content, deltas

    def _content_before_opener(self, text: str, last: bool) -> str:
        content = self._opener_filter.push(text)
        if self._opener_filter.stopped:
            self._in_calls = True
            self._unparsed = text  # what comes before a call's head is skipped
        elif last:
            content += self._opener_filter.flush()
        return content

    def _content_unless_a_call(self, text: str, last: bool) -> str:
        if self._is_all_content:
            return text
        self._unparsed += text
        start = self._unparsed
        if any(start.startswith(head) for head in self._names_by_head):
            self._in_calls = True
            return ""
        may_become_a_call = any(head.startswith(start) for head in self._names_by_head)
        if may_become_a_call and not last:
            return ""
        self._is_all_content = True
        self._unparsed = ""
        return start

    def _parse_calls(self) -> list[CallDelta]:
        deltas = []
        while self._unparsed:
            delta = self._continue_arguments(self._arguments) if self._arguments else self._start_call()
            if delta is None:
                break
            deltas.append(delta)
        return deltas

    def _start_call(self) -> CallDelta | None:
        """Gives None until a whole head has come."""
        found = [(self._unparsed.index(head), head) for head in self._names_by_head if head in self._unparsed]
        if not found:
            return None
        start, head = min(found)
        self._unparsed = self._unparsed[start + len(head) :]
        self._arguments = _ObjectScanner()
        number = self.call_count
        self.call_count += 1
        return CallDelta(number, self._call_id(number), self._names_by_head[head], arguments="")

    def _continue_arguments(self, scanner: "_ObjectScanner") -> CallDelta:
        end = scanner.find_end(self._unparsed)
        if end is None:
            end = len(self._unparsed)
        else:
            self._arguments = None
        arguments = self._unparsed[:end]
        self._unparsed = self._unparsed[end:]
        return CallDelta(self.call_count - 1, id=None, name=None, arguments=arguments)

    def _call_id(self, number: int) -> str:
        characters = random.Random(f"{self._id_seed} {number}").choices(_ID_CHARACTERS, k=_ID_LENGTH)
        return self._dialect.id_prefix + "".join(characters)


class _ObjectScanner:
    """Finds where one JSON object ends, in text that comes in parts."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._after_backslash = False

    def find_end(self, text: str) -> int | None:
        """The index after the object's closing brace, or None if that is not in this part."""
        for index, character in enumerate(text):
            if self._after_backslash:
                self._after_backslash = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._after_backslash = character == "\\"
            elif character == "{":
                self._depth += 1
            elif character == "}":
                self._depth -= 1
                if self._depth == 0:
                    return index + 1
        return None
