"""The messages and tools of a chat request, and what a template expects of them."""

import reprlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from launcher.router.requests.errors import RequestError, invalid
from launcher.router.requests.request import MAX_TOOLS, Body, at_most, parse_json
from launcher.text.tools import Tools

_MAX_PARTS = 256


class _ImageUrl(Body):
    url: str
    detail: Literal["auto", "high"] = "auto"


class _Part(Body):
    model_config = ConfigDict(extra="ignore")

    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: Annotated[_ImageUrl, BeforeValidator(lambda v: {"url": v} if isinstance(v, str) else v)] | None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if (self.text is None, self.image_url is None) != (self.type != "text", self.type == "text"):
            raise ValueError(f"should have {self.type} alone")
        return self


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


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
    content: Annotated[list[_Part], at_most(_MAX_PARTS), BeforeValidator(_as_parts)] | None = None
    tool_calls: Annotated[list[_Call], at_most(MAX_TOOLS)] = []

    @property
    def images(self) -> list[str]:
        return [part.image_url.url for part in self.content or () if part.image_url]

    def for_template(self) -> dict[str, Any]:
        if self.content is None and not self.tool_calls:
            raise invalid("messages", f"a message of role {self.role} needs content")
        calls = {"tool_calls": [call.model_dump() for call in self.tool_calls]} if self.tool_calls else {}
        if self.images and self.role != "user":
            raise invalid("messages", f"only a user's message can hold an image, not one of role {self.role}")
        texts = [part.text for part in self.content or ()]
        parts = [{"type": "image"} if text is None else {"type": "text", "text": text} for text in texts]
        content = parts if self.images else "\n".join(map(str, texts))
        return {**(self.model_extra or {}), "role": self.role, "content": content, **calls}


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
