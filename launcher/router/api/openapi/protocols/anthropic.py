"""Anthropic's Messages API."""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field, Json
from typing_extensions import TypedDict

from launcher.router.api.anthropic import routes
from launcher.router.api.anthropic.bodies import CountBody, MessagesBody
from launcher.router.api.anthropic.errors import format_error
from launcher.router.api.openapi.operation import (
    EVENT_STREAM,
    JSON,
    USES_A_MODEL,
    Count,
    ErrorForm,
    Operation,
    Reply,
    Section,
    about,
    error_bodies,
    one_of,
)
from launcher.router.api.openapi.protocols.openai import CHAT_EXAMPLE, REQUEST_ID, WHOLE_OR_STREAMED

_BY_TYPE = Field(discriminator="type")
_ERROR_TYPES = [body["error"]["type"] for body in error_bodies(format_error)]
_StopReason = Literal["end_turn", "tool_use", "stop_sequence", "max_tokens", "model_context_window_exceeded"]


class AnthropicErrorDetails(TypedDict):
    type: Annotated[str, one_of(_ERROR_TYPES)]
    message: str


class AnthropicError(TypedDict):
    type: Literal["error"]
    error: AnthropicErrorDetails


class TextBlock(TypedDict):
    type: Literal["text"]
    text: str


class ThinkingBlock(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseBlock(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


_Block = Annotated[TextBlock | ThinkingBlock | ToolUseBlock, _BY_TYPE]


class ThinkingTokens(TypedDict):
    thinking_tokens: Count


class MessageUsage(TypedDict):
    input_tokens: Annotated[Count, about("Those of the prompt that were not in the cache.")]
    cache_read_input_tokens: Count
    cache_creation_input_tokens: Count
    output_tokens: Count
    output_tokens_details: NotRequired[ThinkingTokens]


class Message(TypedDict):
    """At the start of a stream it has no content and no `stop_reason` yet."""

    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[_Block]
    stop_reason: _StopReason | None
    stop_sequence: str | None
    usage: MessageUsage


class MessageStart(TypedDict):
    type: Literal["message_start"]
    message: Message


class ContentBlockStart(TypedDict):
    type: Literal["content_block_start"]
    index: Count
    content_block: _Block


class TextDelta(TypedDict):
    type: Literal["text_delta"]
    text: str


class ThinkingDelta(TypedDict):
    type: Literal["thinking_delta"]
    thinking: str


class SignatureDelta(TypedDict):
    type: Literal["signature_delta"]
    signature: str


class InputJsonDelta(TypedDict):
    type: Literal["input_json_delta"]
    partial_json: str


class ContentBlockDelta(TypedDict):
    type: Literal["content_block_delta"]
    index: Count
    delta: Annotated[TextDelta | ThinkingDelta | SignatureDelta | InputJsonDelta, _BY_TYPE]


class ContentBlockStop(TypedDict):
    type: Literal["content_block_stop"]
    index: Count


class MessageEnding(TypedDict):
    stop_reason: _StopReason
    stop_sequence: str | None


class MessageDelta(TypedDict):
    type: Literal["message_delta"]
    delta: MessageEnding
    usage: MessageUsage


class MessageStop(TypedDict):
    type: Literal["message_stop"]


_EventData = (
    MessageStart
    | ContentBlockStart
    | ContentBlockDelta
    | ContentBlockStop
    | MessageDelta
    | MessageStop
    | AnthropicError
)


class MessageEvent(TypedDict):
    event: Annotated[str, about("The `type` of its data.")]
    data: Json[Annotated[_EventData, _BY_TYPE]]


class MessageTokenCount(TypedDict):
    input_tokens: Count


_OPERATIONS = [
    Operation(
        "POST /v1/messages",
        "createMessage",
        "Answer a conversation of blocks",
        {200: Reply(WHOLE_OR_STREAMED, {JSON: Message, EVENT_STREAM: MessageEvent}, REQUEST_ID)},
        body=MessagesBody,
        example=CHAT_EXAMPLE,
        refusals=USES_A_MODEL,
    ),
    Operation(
        "POST /v1/messages/count_tokens",
        "countMessageTokens",
        "Count the tokens of a conversation of blocks",
        {200: Reply("The length of the prompt.", {JSON: MessageTokenCount})},
        body=CountBody,
        example=CHAT_EXAMPLE,
        refusals=USES_A_MODEL,
    ),
]
SECTION = Section("anthropic", routes.PROTOCOL, ErrorForm(AnthropicError, format_error), _OPERATIONS)
