"""The items of a conversation in the Responses API."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from launcher.router.api.responses.tools import CUSTOM_INPUT, full_name
from launcher.router.requests.chats import AcceptStringAsParts, ChatBuilder, parse_arguments
from launcher.router.requests.errors import invalid
from launcher.router.requests.validation import LooseBody

_BY_TYPE = Field(discriminator="type")
_FAIL_FAST = Field(fail_fast=True)


class _Text(LooseBody):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class _Refusal(LooseBody):
    type: Literal["refusal"]
    text: Annotated[str, Field(alias="refusal")]


class _Image(LooseBody):
    type: Literal["input_image"]
    image_url: str  # a file_id would need stored files


_Content = Annotated[list[Annotated[_Text | _Refusal | _Image, _BY_TYPE]], _FAIL_FAST, AcceptStringAsParts]


class _Message(LooseBody):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: _Content

    def add_to(self, builder: ChatBuilder) -> None:
        for part in self.content:
            if not isinstance(part, _Image):
                builder.add_text("system" if self.role == "developer" else self.role, part.text)
            elif self.role == "user":
                builder.add_image(part.image_url)
            else:
                raise invalid("input", f"only a user's message can hold an image, not one of role {self.role}")


class _Reasoning(LooseBody):
    type: Literal["reasoning"]
    content: Annotated[list[_Text], _FAIL_FAST] = []
    summary: Annotated[list[_Text], _FAIL_FAST] = []

    def add_to(self, builder: ChatBuilder) -> None:
        for part in self.content or self.summary:
            builder.add_reasoning(part.text)


class _Call(LooseBody):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str = ""
    input: str = ""

    def add_to(self, builder: ChatBuilder) -> None:
        arguments = parse_arguments(self.arguments) if self.type == "function_call" else {CUSTOM_INPUT: self.input}
        builder.add_call(self.call_id, full_name(self.namespace, self.name), arguments)


class _Output(LooseBody):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Content

    def add_to(self, builder: ChatBuilder) -> None:
        texts = [part.text for part in self.output if not isinstance(part, _Image)]
        builder.add_result(self.call_id, texts, [part.image_url for part in self.output if isinstance(part, _Image)])


def _a_message_by_default(item: Any) -> Any:
    return {**item, "type": item.get("type") or "message"} if isinstance(item, dict) else item


def string_as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


Item = Annotated[_Message | _Reasoning | _Call | _Output, _BY_TYPE, BeforeValidator(_a_message_by_default)]
