"""The messages of a chat request, and the form in which a template expects them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, model_validator

from launcher.router.requests.chats import IMAGE_PART, AcceptStringAsParts, Part, parse_arguments, text_part
from launcher.router.requests.errors import invalid
from launcher.router.requests.request import MAX_TOOLS
from launcher.router.requests.validation import Body, LooseBody, also_takes, at_most

_MAX_PARTS = 256
_OtherRole = Literal["developer", "function"]
_OTHER_NAMES_OF_ROLES = {"developer": "system", "function": "tool"}


def _string_as_image_url(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


def _usual_role(role: Any) -> Any:
    return _OTHER_NAMES_OF_ROLES.get(role, role) if isinstance(role, str) else role


class _ImageUrl(LooseBody):
    url: str
    detail: str = "auto"  # a hint: the model's own settings decide an image's size


class _Part(LooseBody):
    type: Literal["text", "image_url", "refusal", "thinking"]
    text: str | None = None
    image_url: Annotated[_ImageUrl, also_takes(str, _string_as_image_url)] | None = None
    refusal: str | None = None
    thinking: str | None = None

    @model_validator(mode="after")
    def _check_matches_type(self) -> Self:
        given = [name for name in ("text", "image_url", "refusal", "thinking") if getattr(self, name) is not None]
        if given != [self.type]:
            raise ValueError(f"should have {self.type} alone")
        return self

    def for_template(self) -> Part:
        return IMAGE_PART if self.image_url else text_part(self.text or self.refusal or "")


class _Called(LooseBody):
    name: str
    arguments: Annotated[Any, BeforeValidator(parse_arguments)] = {}


class _Call(LooseBody):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Called


class Message(Body):
    model_config = ConfigDict(extra="allow")  # for the template: name, tool_call_id and the like

    role: Annotated[Literal["system", "user", "assistant", "tool"], also_takes(_OtherRole, _usual_role)]
    content: Annotated[list[_Part], at_most(_MAX_PARTS), AcceptStringAsParts] | None = None
    tool_calls: Annotated[list[_Call], at_most(MAX_TOOLS)] = []
    function_call: _Called | None = None  # the older form of one call
    refusal: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None

    @property
    def image_urls(self) -> list[str]:
        parts = self.content or []
        return [part.image_url.url for part in parts if part.image_url]

    def for_template(self) -> dict[str, Any]:
        calls = self.tool_calls or ([_Call(function=self.function_call)] if self.function_call else [])
        reasoning = self._reasoning()
        if self.content is None and not (calls or reasoning or self.refusal):
            raise invalid("messages", f"a message of role {self.role} needs content")
        if self.image_urls and self.role != "user":
            raise invalid("messages", f"only a user's message can hold an image, not one of role {self.role}")
        message = dict(self.model_extra or {})
        message["role"] = self.role
        message["content"] = self._content_for_template()
        if self.role == "tool":
            message.setdefault("tool_call_id", "")  # the result of a `function_call` has none
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [call.model_dump() for call in calls]
        return message

    def _reasoning(self) -> str:
        for text in (self.reasoning_content, self.reasoning):
            if text and isinstance(text, str):
                return text
        return "\n".join(part.thinking for part in self.content or [] if part.thinking)

    def _content_for_template(self) -> str | list[Part]:
        parts = [part.for_template() for part in self.content or [] if part.type != "thinking"]
        if self.image_urls:
            return parts
        return "\n".join(part["text"] for part in parts) or self.refusal or ""
