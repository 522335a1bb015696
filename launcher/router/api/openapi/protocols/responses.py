"""OpenAI's Responses API."""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field, Json
from typing_extensions import TypedDict

from launcher.router.api.openapi.operation import (
    EVENT_STREAM,
    JSON,
    USES_A_MODEL,
    Count,
    Operation,
    Parameter,
    Reply,
    Section,
    about,
)
from launcher.router.api.openapi.protocols.openai import (
    ERROR_FORM,
    REQUEST_ID,
    WHOLE_OR_STREAMED,
    OpenAIErrorDetails,
    TokenLogprob,
)
from launcher.router.api.responses import routes
from launcher.router.api.responses.bodies import ResponseBody
from launcher.router.requests.errors import ErrorKind

_BY_TYPE = Field(discriminator="type")


class OutputText(TypedDict):
    type: Literal["output_text"]
    text: str
    annotations: Annotated[list[Any], Field(max_length=0)]
    logprobs: list[TokenLogprob]


class ReasoningText(TypedDict):
    type: Literal["reasoning_text"]
    text: str


class _Item(TypedDict):
    id: str
    status: Literal["in_progress", "completed", "incomplete"]


class MessageItem(_Item):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText]


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: list[ReasoningText]
    summary: Annotated[list[Any], Field(max_length=0)]


class _CallItem(_Item):
    call_id: str
    name: str
    namespace: NotRequired[str]


class FunctionCallItem(_CallItem):
    type: Literal["function_call"]
    arguments: Annotated[str, about("A JSON object, unless the item is not completed.")]


class CustomToolCallItem(_CallItem):
    type: Literal["custom_tool_call"]
    input: str


_OutputItem = Annotated[MessageItem | ReasoningItem | FunctionCallItem | CustomToolCallItem, _BY_TYPE]


class InputTokensDetails(TypedDict):
    cached_tokens: Count
    cache_write_tokens: Count


class OutputTokensDetails(TypedDict):
    reasoning_tokens: Count


class ResponseUsage(TypedDict):
    input_tokens: Count
    input_tokens_details: InputTokensDetails
    output_tokens: Count
    output_tokens_details: OutputTokensDetails
    total_tokens: Count


class ResponseFailure(TypedDict):
    code: Literal["server_error"]
    message: str


class IncompleteDetails(TypedDict):
    reason: Literal["max_output_tokens"]


class _RepeatedFromTheRequest(TypedDict):
    instructions: str | None
    max_output_tokens: Count | None
    parallel_tool_calls: bool
    reasoning: dict[str, Any]
    text: dict[str, Any]
    tool_choice: str | dict[str, Any]
    tools: list[dict[str, Any]]
    top_logprobs: Count
    truncation: Literal["disabled", "auto"]
    # A request may give anything for these.
    max_tool_calls: Any
    metadata: Any
    prompt_cache_key: Any
    safety_identifier: Any
    user: Any


class ModelResponse(_RepeatedFromTheRequest):
    """An answer, with the settings of its request."""

    id: str
    object: Literal["response"]
    created_at: Count
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    model: str
    output: list[_OutputItem]
    error: ResponseFailure | None
    incomplete_details: IncompleteDetails | None
    usage: ResponseUsage | None
    temperature: float
    top_p: float
    store: Literal[False]
    background: Literal[False]
    previous_response_id: None


class _Numbered(TypedDict):
    sequence_number: Count


class _InAnItem(_Numbered):
    item_id: str
    output_index: Count


class _InAPart(_InAnItem):
    content_index: Count


class ResponseChanged(_Numbered):
    type: Literal[
        "response.created", "response.in_progress", "response.completed", "response.incomplete", "response.failed"
    ]
    response: ModelResponse


class OutputItemChanged(_Numbered):
    type: Literal["response.output_item.added", "response.output_item.done"]
    output_index: Count
    item: _OutputItem


class ContentPartChanged(_InAPart):
    type: Literal["response.content_part.added", "response.content_part.done"]
    part: Annotated[OutputText | ReasoningText, _BY_TYPE]


class OutputTextDelta(_InAPart):
    type: Literal["response.output_text.delta"]
    delta: str
    logprobs: list[TokenLogprob]


class OutputTextDone(_InAPart):
    type: Literal["response.output_text.done"]
    text: str
    logprobs: list[TokenLogprob]


class ReasoningTextDelta(_InAPart):
    type: Literal["response.reasoning_text.delta"]
    delta: str


class ReasoningTextDone(_InAPart):
    type: Literal["response.reasoning_text.done"]
    text: str


class CallDelta(_InAnItem):
    type: Literal["response.function_call_arguments.delta", "response.custom_tool_call_input.delta"]
    delta: str


class FunctionCallDone(_InAnItem):
    type: Literal["response.function_call_arguments.done"]
    name: str
    arguments: str


class CustomToolCallDone(_InAnItem):
    type: Literal["response.custom_tool_call_input.done"]
    input: str


class ResponseStreamError(_Numbered):
    """`response.failed` follows it."""

    type: Literal["error"]
    code: str
    message: str
    param: str | None
    error: OpenAIErrorDetails


_EventData = (
    ResponseChanged
    | OutputItemChanged
    | ContentPartChanged
    | OutputTextDelta
    | OutputTextDone
    | ReasoningTextDelta
    | ReasoningTextDone
    | CallDelta
    | FunctionCallDone
    | CustomToolCallDone
    | ResponseStreamError
)


class ResponseEvent(TypedDict):
    event: Annotated[str, about("The `type` of its data.")]
    data: Json[Annotated[_EventData, _BY_TYPE]]


class ResponseTokenCount(TypedDict):
    object: Literal["response.input_tokens"]
    input_tokens: Count


def _on_a_stored_response(method: str, operation_id: str, summary: str) -> Operation:
    return Operation(
        f"{method} /v1/responses/{{id}}",
        operation_id,
        summary,
        replies={},
        description="This server stores no responses, so it answers 404. A routed worker may have one.",
        parameters=[Parameter("id", str, "The response's id, and any path below that.")],
        refusals=[ErrorKind.NOT_FOUND],
    )


_OPERATIONS = [
    Operation(
        "POST /v1/responses",
        "createResponse",
        "Answer a conversation of items",
        {200: Reply(WHOLE_OR_STREAMED, {JSON: ModelResponse, EVENT_STREAM: ResponseEvent}, REQUEST_ID)},
        description="`previous_response_id`, `conversation`, `prompt` and `background` are refused.",
        body=ResponseBody,
        example={"input": "Name a colour.", "max_output_tokens": 20},
        refusals=USES_A_MODEL,
    ),
    Operation(
        "POST /v1/responses/input_tokens",
        "countResponseTokens",
        "Count the tokens of a conversation of items",
        {200: Reply("The length of the prompt.", {JSON: ResponseTokenCount})},
        body=ResponseBody,
        example={"input": "Name a colour."},
        refusals=USES_A_MODEL,
    ),
    _on_a_stored_response("GET", "getStoredResponse", "Get a stored response (not supported)"),
    _on_a_stored_response("POST", "changeStoredResponse", "Cancel a stored response (not supported)"),
    _on_a_stored_response("DELETE", "deleteStoredResponse", "Delete a stored response (not supported)"),
]
SECTION = Section("responses", routes.PROTOCOL, ERROR_FORM, _OPERATIONS)
