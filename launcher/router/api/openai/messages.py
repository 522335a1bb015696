"""The messages and tools of a chat request, and what a template expects of them."""

import reprlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from launcher.router.errors import RequestError, invalid
from launcher.router.request import MAX_TOOLS, Body, at_most, parse_json
from launcher.text.tools import Tools


def _text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if not all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str) for part in content
    ):
        raise ValueError("should hold only text parts")
    return "\n".join(part["text"] for part in content)


def _parsed(arguments: Any) -> Any:
    """Templates expect an object. Text that a token limit cut short stays as it is."""
    with suppress(RequestError):
        return parse_json(arguments.encode() or b"{}", "arguments") if isinstance(arguments, str) else arguments
    return arguments


class _Called(Body):
    model_config = ConfigDict(extra="ignore")

    name: str
    arguments: Annotated[Any, BeforeValidator(_parsed)] = {}


class _Call(Body):
    model_config = ConfigDict(extra="ignore")

    id: str = ""
    type: Literal["function"] = "function"
    function: _Called


class Message(Body):
    model_config = ConfigDict(extra="allow")  # for the template: name, tool_call_id and the like

    role: Annotated[
        Literal["system", "user", "assistant", "tool"], BeforeValidator(lambda v: "system" if v == "developer" else v)
    ]
    content: Annotated[str, BeforeValidator(_text)] | None = None
    tool_calls: Annotated[list[_Call], at_most(MAX_TOOLS)] = []

    def for_template(self) -> dict[str, Any]:
        if self.content is None and not self.tool_calls:
            raise invalid("messages", f"a message of role {self.role} needs content")
        calls = {"tool_calls": [call.model_dump() for call in self.tool_calls]} if self.tool_calls else {}
        return {**(self.model_extra or {}), "role": self.role, "content": self.content or "", **calls}


class _Function(Body):
    name: Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = True  # it always is


class Tool(Body):
    type: Literal["function"]
    function: _Function


def read_tools(tools: Sequence[Tool], choice: Any, *, parallel: bool) -> Tools | None:
    functions = [
        {key: value for key, value in tool.function if value is not None and key != "strict"} for tool in tools
    ]
    names = [tool.function.name for tool in tools]
    if len(set(names)) < len(names):
        raise invalid("tools", "two of them have the same name")
    if choice in ("none", "auto") or (choice == "required" and tools):
        return Tools(functions, choice, parallel=parallel) if tools else None
    named = choice.get("function") if isinstance(choice, dict) else {"name": choice}
    if not isinstance(named, dict) or named.get("name") not in names:
        raise invalid("tool_choice", f"should be none, auto, required or one of the tools, got {reprlib.repr(choice)}")
    return Tools(functions, "required", only=named["name"])
