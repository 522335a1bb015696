"""The messages of a chat request, and the form in which a template expects them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, model_validator

from launcher.router.requests.errors import RequestError, invalid
from launcher.router.requests.request import MAX_TOOLS
from launcher.router.requests.validation import Body, at_most, parse_json

_MAX_PARTS = 256


def _string_as_image_url(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


def _string_as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _developer_as_system(role: Any) -> Any:
    return "system" if role == "developer" else role


def _parse_arguments(arguments: Any) -> Any:
    """Templates expect an object. Text that a token limit cut short stays as it is."""
    if not isinstance(arguments, str):
        return arguments
    try:
        return parse_json(arguments.encode() or b"{}", "arguments")
    except RequestError:
        return arguments


class _ImageUrl(Body):
    url: str
    detail: Literal["auto", "high"] = "auto"


class _Part(Body):
    model_config = ConfigDict(extra="ignore")

    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: Annotated[_ImageUrl, BeforeValidator(_string_as_image_url)] | None = None

    @model_validator(mode="after")
    def _check_matches_type(self) -> Self:
        given = [name for name in ("text", "image_url") if getattr(self, name) is not None]
        if given != [self.type]:
            raise ValueError(f"should have {self.type} alone")
        return self

    def for_template(self) -> dict[str, Any]:
        if self.type == "text":
            return {"type": "text", "text": self.text}
        return {"type": "image"}


class _Called(Body):
    model_config = ConfigDict(extra="ignore")

    name: str
    arguments: Annotated[Any, BeforeValidator(_parse_arguments)] = {}


class _Call(Body):
    model_config = ConfigDict(extra="ignore")

    id: str = ""
    type: Literal["function"] = "function"
    function: _Called


class Message(Body):
    model_config = ConfigDict(extra="allow")  # for the template: name, tool_call_id and the like

    role: Annotated[Literal["system", "user", "assistant", "tool"], BeforeValidator(_developer_as_system)]
    content: Annotated[list[_Part], at_most(_MAX_PARTS), BeforeValidator(_string_as_parts)] | None = None
    tool_calls: Annotated[list[_Call], at_most(MAX_TOOLS)] = []

    @property
    def image_urls(self) -> list[str]:
        parts = self.content or []
        return [part.image_url.url for part in parts if part.image_url]

    def for_template(self) -> dict[str, Any]:
        if self.content is None and not self.tool_calls:
            raise invalid("messages", f"a message of role {self.role} needs content")
        if self.image_urls and self.role != "user":
            raise invalid("messages", f"only a user's message can hold an image, not one of role {self.role}")
        message = dict(self.model_extra or {})
        message["role"] = self.role
        message["content"] = self._content_for_template()
        if self.tool_calls:
            message["tool_calls"] = [call.model_dump() for call in self.tool_calls]
        return message

    def _content_for_template(self) -> str | list[dict[str, Any]]:
        parts = self.content or []
        if self.image_urls:
            return [part.for_template() for part in parts]
        return "\n".join(part.text or "" for part in parts)
