"""Splits a streamed answer into content and tool calls. The grammar has made sure of their form."""

import secrets
import string
from typing import NamedTuple

from launcher.text.stream import StopFilter
from launcher.text.tools import Dialect, Tools


class CallDelta(NamedTuple):
    number: int
    id: str | None  # this and the name come once, with a call's start
    name: str | None
    arguments: str


class CallParser:
    def __init__(self, dialect: Dialect, tools: Tools) -> None:
        self._dialect = dialect
        self._heads = {dialect.head(each["name"]): each["name"] for each in tools.functions}
        self._opener = StopFilter([dialect.opener])
        self._in_calls = self._only_content = False
        self._unsorted = ""
        self._depth, self._in_string, self._escaped = 0, False, False
        self._in_arguments = False
        self.count = 0

    def push(self, text: str, *, last: bool) -> tuple[str, list[CallDelta]]:
        content = ""
        if not self._in_calls:
            content, text = self._until_calls(text, last)
        deltas = []
        self._unsorted += text
        while self._in_calls and self._unsorted:
            if self._in_arguments:
                deltas.append(CallDelta(self.count - 1, None, None, self._take_arguments()))
            elif found := [(at, head) for head in self._heads if (at := self._unsorted.find(head)) >= 0]:
                at, head = min(found)
                self._unsorted, self._in_arguments = self._unsorted[at + len(head) :], True
                identifier = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
                deltas.append(CallDelta(self.count, self._dialect.id_prefix + identifier, self._heads[head], ""))
                self.count += 1
            else:
                break
        return content, deltas

    def _until_calls(self, text: str, last: bool) -> tuple[str, str]:
        """What is content, and what belongs to the calls."""
        if self._dialect.opener:
            content = self._opener.push(text)
            self._in_calls = self._opener.stopped
            return (content, text) if self._in_calls else (content + self._opener.flush() * last, "")
        if self._only_content:
            return text, ""
        start, self._unsorted = self._unsorted + text, ""
        self._in_calls = any(start.startswith(head) for head in self._heads)
        self._only_content = not self._in_calls and (last or not any(head.startswith(start) for head in self._heads))
        return (start, "") if self._only_content else ("", start)

    def _take_arguments(self) -> str:
        end = len(self._unsorted)
        for at, character in enumerate(self._unsorted):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    end, self._in_arguments = at + 1, False
                    break
        arguments, self._unsorted = self._unsorted[:end], self._unsorted[end:]
        return arguments
