"""Puts a conversation into the form that one chat template takes.

A message comes with a role and a content, and perhaps reasoning_content, tool_calls or a tool_call_id. What a template
cannot write itself is written into the content.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from pydantic_core import from_json

from launcher.text.parsing.answer import nine_characters
from launcher.text.syntax.calls import CallSyntax, IdStyle
from launcher.text.syntax.catalog import HERMES
from launcher.text.template import ChatMessage
from launcher.text.tools import Tools

AS_A_PART = "as a part of the content"
_EXAMPLE_CALL = {"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}
_NINE_CHARACTERS = re.compile("[a-zA-Z0-9]{9}")


@dataclass(frozen=True)
class Habits:
    """What a template does with tools and reasoning. The defaults are for one that knows of neither."""

    syntax: CallSyntax = HERMES
    lists_tools: bool = False
    writes_calls: bool = False
    writes_results: bool = False
    wants_arguments_as_text: bool = False
    wants_none_beside_calls: bool = False  # in place of an empty content
    reasoning_key: str = "reasoning_content"  # or AS_A_PART
    takes_reasoning_beside_content: bool = True  # in a message that has calls

    def adapt(
        self, messages: Sequence[ChatMessage], tools: Tools | None
    ) -> tuple[list[ChatMessage], list[Mapping[str, Any]] | None]:
        """The messages and the tools to give the template."""
        turns = [self._adapt_message(message) for message in messages]
        if not self.writes_results:
            turns = list(_results_as_user_turns(turns))
        if not tools or tools.choice == "none":
            return turns, None
        if self.lists_tools:
            return turns, [{"type": "function", "function": function} for function in tools.functions]
        # The instructions go in the first turn, whichever it is, because some templates refuse a system message.
        first, *rest = turns
        return [{**first, "content": _prepend(self._instructions(tools), first["content"] or "")}, *rest], None

    def _adapt_message(self, message: ChatMessage) -> ChatMessage:
        adapted = dict(message)
        if "tool_call_id" in adapted:
            adapted["tool_call_id"] = self._id(adapted["tool_call_id"])
        if calls := adapted.get("tool_calls"):
            self._adapt_calls(adapted, calls)
        if reasoning := adapted.get("reasoning_content"):
            self._adapt_reasoning(adapted, reasoning)
        return adapted

    def _adapt_calls(self, message: dict[str, Any], calls: Sequence[Mapping[str, Any]]) -> None:
        if not self.writes_calls:
            written = self.syntax.write([call["function"] for call in calls])
            message["content"] = f"{message['content']}\n{written}".lstrip()
            del message["tool_calls"]
            return
        message["tool_calls"] = [self._adapt_call(call) for call in calls]
        if self.wants_none_beside_calls:
            message["content"] = message["content"] or None

    def _adapt_call(self, call: Mapping[str, Any]) -> Mapping[str, Any]:
        function = dict(call["function"])
        if not self.wants_arguments_as_text:
            function["arguments"] = _as_far_as_they_go(function["arguments"])
        elif not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return {**call, "id": self._id(call["id"]), "function": function}

    def _adapt_reasoning(self, message: dict[str, Any], reasoning: str) -> None:
        content = message["content"]
        if self.reasoning_key == AS_A_PART:
            text_parts = [{"type": "text", "text": content}] if content else []
            message["content"] = [{"type": "thinking", "thinking": reasoning}, *text_parts]
        elif content and message.get("tool_calls") and not self.takes_reasoning_beside_content:
            message[self.reasoning_key] = f"{reasoning}\n\n{content}"
            message["content"] = ""
        else:
            message[self.reasoning_key] = reasoning

    def _id(self, given: Any) -> Any:
        """A conversation may have begun with another model, or in a client that makes ids of its own."""
        if self.syntax.ids is IdStyle.NINE_CHARACTERS and not _NINE_CHARACTERS.fullmatch(str(given)):
            return nine_characters(str(given))
        return given

    def _instructions(self, tools: Tools) -> str:
        listing = "\n".join(json.dumps(function, ensure_ascii=False) for function in tools.functions)
        example = self.syntax.write([_EXAMPLE_CALL])
        return f"You can call these functions:\n{listing}\n\nTo call one, reply in this form:\n{example}"


def _results_as_user_turns(messages: Sequence[ChatMessage]) -> Iterator[ChatMessage]:
    """Results and what the user says beside them make one turn, since many templates demand that roles alternate."""
    for _, group in groupby(messages, key=lambda message: message["role"] in ("tool", "user")):
        run = list(group)
        if all(message["role"] != "tool" for message in run):
            yield from run
            continue
        contents = [
            f"<tool_response>\n{message['content']}\n</tool_response>"
            if message["role"] == "tool"
            else message["content"]
            for message in run
        ]
        yield {"role": "user", "content": _join(contents)}


def _join(contents: Sequence[Any]) -> Any:
    """Each content is a string or a list of parts."""
    if all(isinstance(content, str) for content in contents):
        return "\n".join(contents)
    parts: list[Any] = []
    for content in contents:
        parts += [{"type": "text", "text": f"{content}\n"}] if isinstance(content, str) else content
    return parts


def _as_far_as_they_go(arguments: Any) -> Any:
    """Most templates take only an object. A token limit may have cut the arguments short."""
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = from_json(arguments, allow_partial="trailing-strings")
    return arguments if isinstance(arguments, dict) else {}


def _prepend(text: str, content: Any) -> Any:
    if isinstance(content, str):
        return f"{text}\n\n{content}"
    return [{"type": "text", "text": f"{text}\n\n"}, *content]
