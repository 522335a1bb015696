"""Writes tools, calls and their results into plain turns, for a chat template that knows nothing of tools."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from launcher.text.template import ChatMessage
from launcher.text.tools import Dialect, Tools

_EXAMPLE_CALL = {"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}


def as_plain_turns(messages: Sequence[ChatMessage], tools: Tools | None, dialect: Dialect) -> list[ChatMessage]:
    turns = list(_without_tool_fields(messages, dialect))
    if not tools or tools.choice == "none":
        return turns
    # The instructions go in the first turn, whichever it is, because some templates refuse a system message.
    first, *rest = turns
    content = _prepend(_instructions(tools, dialect), first["content"])
    return [{**first, "content": content}, *rest]


def _without_tool_fields(messages: Sequence[ChatMessage], dialect: Dialect) -> Iterator[ChatMessage]:
    for are_results, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        if are_results:
            results = [f"<tool_response>\n{message['content']}\n</tool_response>" for message in run]
            yield {"role": "user", "content": "\n".join(results)}
        else:
            for message in run:
                yield _with_calls_as_text(message, dialect)


def _with_calls_as_text(message: ChatMessage, dialect: Dialect) -> ChatMessage:
    calls = message.get("tool_calls")
    if not calls:
        return message
    written = _write_calls([call["function"] for call in calls], dialect)
    return {"role": message["role"], "content": f"{message['content']}\n{written}".lstrip()}


def _instructions(tools: Tools, dialect: Dialect) -> str:
    listing = "\n".join(json.dumps(function, ensure_ascii=False) for function in tools.functions)
    example = _write_calls([_EXAMPLE_CALL], dialect)
    return f"You can call these functions:\n{listing}\n\nTo call one, reply in this form:\n{example}"


def _prepend(text: str, content: Any) -> Any:
    if isinstance(content, str):
        return f"{text}\n\n{content}"
    return [{"type": "text", "text": f"{text}\n\n"}, *content]


def _write_calls(calls: Sequence[Mapping[str, Any]], dialect: Dialect) -> str:
    texts = []
    for call in calls:
        arguments = json.dumps(call["arguments"], ensure_ascii=False)
        texts.append(dialect.call_head(call["name"]) + arguments + "}")
    separator = "".join(dialect.between)
    return dialect.opener + dialect.before + separator.join(texts) + "".join(dialect.after)
