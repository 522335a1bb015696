"""OpenAI's chats, completions and models."""

from typing import Annotated, Literal, NotRequired

from pydantic import Field, Json
from typing_extensions import TypedDict

from launcher.router.api.openai import routes
from launcher.router.api.openai.bodies import ChatBody, CompletionBody
from launcher.router.api.openai.errors import format_error
from launcher.router.api.openapi.operation import (
    ASKS_ABOUT_A_MODEL,
    EVENT_STREAM,
    JSON,
    USES_A_MODEL,
    Count,
    ErrorForm,
    Logprob,
    Operation,
    Parameter,
    Reply,
    Section,
    about,
    error_bodies,
    one_of,
)

WHOLE_OR_STREAMED = "The whole answer, or with `stream` its events."
REQUEST_ID = {"x-request-id": "The request's name in the log: the one that the client sent, or else the answer's."}
CHAT_EXAMPLE = {"messages": [{"role": "user", "content": "Name a colour."}], "max_tokens": 20}

_ERROR_TYPES = [body["error"]["type"] for body in error_bodies(format_error)]
_ChatFinish = Literal["stop", "length", "tool_calls", "function_call"]
_CompletionFinish = Literal["stop", "length"]


class OpenAIErrorDetails(TypedDict):
    message: str
    type: Annotated[str, one_of(_ERROR_TYPES)]
    param: Annotated[str | None, about("The field that is at fault.")]
    code: Annotated[str, about("The kind of error. For a prompt that is too long, `context_length_exceeded`.")]


class OpenAIError(TypedDict):
    error: OpenAIErrorDetails


class Model(TypedDict):
    id: Annotated[str, about("A name that a request may give.")]
    object: Literal["model"]
    created: Count
    owned_by: str
    root: Annotated[str, about("For an alias or an adapter, the model's own name.")]
    parent: Annotated[str | None, about("For an adapter, its model.")]
    max_model_len: Annotated[Count | None, about("The context, in tokens. That of a routed worker is not known.")]


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[Model]


class PromptTokensDetails(TypedDict):
    cached_tokens: Count


class CompletionTokensDetails(TypedDict):
    reasoning_tokens: Count


class CompletionUsage(TypedDict):
    """Only the last count of a stream has the details."""

    prompt_tokens: Count
    completion_tokens: Count
    total_tokens: Count
    prompt_tokens_details: NotRequired[PromptTokensDetails]
    completion_tokens_details: NotRequired[CompletionTokensDetails]


class PromptLogprob(TypedDict):
    logprob: Logprob
    rank: Annotated[Count | None, about("From 1. It is not known for a token that is not among the likeliest.")]
    decoded_token: str


class _AboutThePrompt(TypedDict, total=False):
    prompt_token_ids: Annotated[list[Count], about("With `return_token_ids`.")]
    prompt_logprobs: Annotated[list[dict[str, PromptLogprob] | None], about("By token id. The first token has none.")]


class _Envelope(TypedDict):
    id: str
    created: Count
    model: str
    system_fingerprint: str


class _Choice(TypedDict):
    index: Count
    stop_reason: NotRequired[Annotated[str | Count, about("The request's stop string or token that ended the answer.")]]
    token_ids: NotRequired[Annotated[list[Count], about("With `return_token_ids`.")]]


class CompletionLogprobs(TypedDict):
    """Each list has an entry for each token. The first of an echoed prompt has no log-probabilities."""

    tokens: list[str]
    token_logprobs: list[Logprob | None]
    top_logprobs: list[dict[str, Logprob] | None]
    text_offset: list[Count]


class _CompletionChoice(_Choice, _AboutThePrompt):
    text: str
    logprobs: CompletionLogprobs | None


class CompletionChoice(_CompletionChoice):
    finish_reason: _CompletionFinish


class CompletionChunkChoice(_CompletionChoice):
    finish_reason: _CompletionFinish | None


class Completion(_Envelope):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    usage: CompletionUsage


class CompletionChunk(_Envelope):
    object: Literal["text_completion"]
    choices: list[CompletionChunkChoice]
    usage: NotRequired[CompletionUsage | None]


class CompletionEvent(TypedDict):
    data: Json[CompletionChunk | OpenAIError] | Literal["[DONE]"]


class TopLogprob(TypedDict):
    token: str
    logprob: Logprob
    bytes: list[Annotated[int, Field(ge=0, le=255)]]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]
    refusal: None


class FunctionCall(TypedDict):
    name: str
    arguments: Annotated[str, about("A JSON object, which `max_tokens` may have cut short.")]


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: FunctionCall


class FunctionCallDelta(TypedDict):
    name: NotRequired[str]
    arguments: str


class ToolCallDelta(TypedDict):
    """A call comes in pieces with the same index. The first has its id, type and name."""

    index: Count
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: FunctionCallDelta


class _Said(TypedDict):
    content: str | None
    reasoning: NotRequired[str]
    reasoning_content: NotRequired[Annotated[str, about("The same as `reasoning`.")]]


class ChatMessage(_Said):
    role: Literal["assistant"]
    refusal: None
    tool_calls: NotRequired[list[ToolCall]]
    function_call: NotRequired[Annotated[FunctionCall, about("In place of `tool_calls`, for `functions`.")]]


class ChatDelta(_Said):
    role: NotRequired[Literal["assistant"]]
    tool_calls: NotRequired[list[ToolCallDelta]]
    function_call: NotRequired[FunctionCallDelta]


class ChatChoice(_Choice):
    message: ChatMessage
    logprobs: ChatLogprobs | None
    finish_reason: _ChatFinish


class ChatChunkChoice(_Choice):
    delta: ChatDelta
    logprobs: ChatLogprobs | None
    finish_reason: _ChatFinish | None


class ChatCompletion(_Envelope, _AboutThePrompt):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: CompletionUsage


class ChatCompletionChunk(_Envelope):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]
    usage: NotRequired[CompletionUsage | None]
    prompt_token_ids: NotRequired[Annotated[list[Count], about("In the first chunk, with `return_token_ids`.")]]


class ChatCompletionEvent(TypedDict):
    data: Json[ChatCompletionChunk | OpenAIError] | Literal["[DONE]"]


ERROR_FORM = ErrorForm(OpenAIError, format_error)
_OPERATIONS = [
    Operation(
        "POST /v1/chat/completions",
        "createChatCompletion",
        "Answer a conversation",
        {200: Reply(WHOLE_OR_STREAMED, {JSON: ChatCompletion, EVENT_STREAM: ChatCompletionEvent}, REQUEST_ID)},
        body=ChatBody,
        example=CHAT_EXAMPLE,
        refusals=USES_A_MODEL,
    ),
    Operation(
        "POST /v1/completions",
        "createCompletion",
        "Continue a text",
        {200: Reply(WHOLE_OR_STREAMED, {JSON: Completion, EVENT_STREAM: CompletionEvent}, REQUEST_ID)},
        body=CompletionBody,
        example={"prompt": "Once upon a time", "max_tokens": 20},
        refusals=USES_A_MODEL,
    ),
    Operation(
        "GET /v1/models",
        "listModels",
        "List the names that a request may give",
        {200: Reply("The models, their aliases and adapters, and those of routed workers.", {JSON: ModelList})},
        refusals=ASKS_ABOUT_A_MODEL,
    ),
    Operation(
        "GET /v1/models/{name}",
        "getModel",
        "Describe a model",
        {200: Reply("The model.", {JSON: Model})},
        parameters=[Parameter("name", str, "One of the listed names. It may hold slashes.")],
        refusals=ASKS_ABOUT_A_MODEL,
    ),
]
SECTION = Section("openai", routes.PROTOCOL, ERROR_FORM, _OPERATIONS)
