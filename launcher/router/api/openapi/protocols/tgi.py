"""The routes of Text Generation Inference, and SageMaker's /invocations."""

from typing import Annotated, Literal, NotRequired

from pydantic import Field, Json
from typing_extensions import TypedDict

from launcher.router.api.openai.bodies import ChatBody, CompletionBody
from launcher.router.api.openapi.operation import (
    ASKS_ABOUT_A_MODEL,
    EVENT_STREAM,
    JSON,
    USES_A_MODEL,
    Count,
    ErrorForm,
    Logprob,
    Operation,
    Reply,
    Section,
    about,
    error_bodies,
    one_of,
)
from launcher.router.api.openapi.protocols import openai
from launcher.router.api.openapi.protocols.vllm import VllmTokens
from launcher.router.api.tgi import routes
from launcher.router.api.tgi.bodies import GenerateBody
from launcher.router.api.tgi.errors import format_error
from launcher.router.api.vllm.bodies import TokenizeChatBody, TokenizeTextBody
from launcher.router.requests.errors import ErrorKind

_ERROR_TYPES = [body["error_type"] for body in error_bodies(format_error)]
_EXAMPLE = {"inputs": "Once upon a time", "parameters": {"max_new_tokens": 20}}


class TgiError(TypedDict):
    error: str
    error_type: Annotated[str, one_of(_ERROR_TYPES)]


class PrefillToken(TypedDict):
    id: Count
    text: str
    logprob: Annotated[Logprob | None, about("The first token has none.")]


class GeneratedToken(TypedDict):
    id: Count
    text: str
    logprob: Logprob
    special: bool


class _Details(TypedDict):
    finish_reason: Literal["eos_token", "stop_sequence", "length"]
    generated_tokens: Count
    seed: Annotated[int | None, about("A greedy answer has none.")]


class GenerationDetails(_Details):
    prefill: Annotated[list[PrefillToken], about("With `decoder_input_details`.")]
    tokens: list[GeneratedToken]
    top_tokens: NotRequired[Annotated[list[list[GeneratedToken]], about("With `top_n_tokens`.")]]


class Generation(TypedDict):
    generated_text: str
    details: NotRequired[GenerationDetails]


class StreamDetails(_Details):
    input_length: Count


class GenerationChunk(TypedDict):
    """One token. Only the last has `generated_text` and `details`."""

    index: Annotated[Count, about("From 1.")]
    token: GeneratedToken
    top_tokens: NotRequired[Annotated[list[GeneratedToken], about("With `top_n_tokens`.")]]
    generated_text: str | None
    details: StreamDetails | None


class GenerationEvent(TypedDict):
    data: Json[GenerationChunk | TgiError]


class InvocationEvent(TypedDict):
    data: Json[GenerationChunk | openai.ChatCompletionChunk | openai.CompletionChunk | TgiError] | Literal["[DONE]"]


class LocatedToken(TypedDict):
    """`start` and `stop` count the characters of the text."""

    id: Count
    text: str
    start: Count
    stop: Count


class ChatTokens(TypedDict):
    tokenize_response: list[LocatedToken]
    templated_text: str


class TgiInfo(TypedDict):
    model_id: str
    model_sha: str | None
    model_dtype: str
    model_device_type: str
    model_pipeline_tag: Literal["text-generation", "feature-extraction", "text-ranking"]
    max_concurrent_requests: Count
    max_best_of: Count
    max_stop_sequences: Count
    max_input_tokens: Count
    max_total_tokens: Count
    max_batch_size: Count | None
    max_client_batch_size: Count
    validation_workers: Count
    router: str
    version: str


_OneGeneration = Annotated[list[Generation], Field(min_length=1, max_length=1)]
_Invoked = _OneGeneration | openai.ChatCompletion | openai.Completion

ERROR_FORM = ErrorForm(TgiError, format_error)
_OPERATIONS = [
    Operation(
        "POST /generate",
        "generate",
        "Continue a text",
        {200: Reply("The whole answer.", {JSON: Generation}, openai.REQUEST_ID)},
        body=GenerateBody,
        example=_EXAMPLE,
        refusals=USES_A_MODEL,
    ),
    Operation(
        "POST /generate_stream",
        "generateStream",
        "Continue a text, token by token",
        {200: Reply("An event for each token.", {EVENT_STREAM: GenerationEvent}, openai.REQUEST_ID)},
        body=GenerateBody,
        example=_EXAMPLE,
        refusals=USES_A_MODEL,
    ),
    Operation(
        "POST /",
        "generateAtRoot",
        "Continue a text, whole or token by token",
        {
            200: Reply(
                openai.WHOLE_OR_STREAMED, {JSON: _OneGeneration, EVENT_STREAM: GenerationEvent}, openai.REQUEST_ID
            )
        },
        body=GenerateBody,
        example=_EXAMPLE,
        refusals=USES_A_MODEL,
    ),
    Operation(
        "POST /invocations",
        "invoke",
        "Answer any of three kinds of request, for SageMaker",
        {200: Reply(openai.WHOLE_OR_STREAMED, {JSON: _Invoked, EVENT_STREAM: InvocationEvent}, openai.REQUEST_ID)},
        description="A body with `inputs` is answered as on `/`, one with `messages` as a chat, and one with `prompt` "
        "as a completion.",
        body=GenerateBody | ChatBody | CompletionBody,
        example=openai.CHAT_EXAMPLE,
        refusals=USES_A_MODEL,
    ),
    Operation(
        "POST /tokenize",
        "tokenize",
        "Turn a text or a conversation into tokens",
        {200: Reply("The tokens.", {JSON: list[LocatedToken] | VllmTokens})},
        description="A body with `inputs` is TGI's, and gets a list. One with `prompt` or `messages` is vLLM's, and "
        "gets an object, or an error in OpenAI's form.",
        body=GenerateBody | TokenizeTextBody | TokenizeChatBody,
        example={"inputs": "Once upon a time"},
        refusals=USES_A_MODEL,
        error_forms=[ERROR_FORM, openai.ERROR_FORM],
    ),
    Operation(
        "POST /chat_tokenize",
        "tokenizeChat",
        "Apply the chat template to a conversation, and turn that into tokens",
        {200: Reply("The prompt and its tokens.", {JSON: ChatTokens})},
        body=ChatBody,
        example=openai.CHAT_EXAMPLE,
        refusals=USES_A_MODEL,
    ),
    Operation(
        "GET /info",
        "getInfo",
        "Describe the first model, and the server's limits",
        {200: Reply("The model and the limits.", {JSON: TgiInfo})},
        refusals=[*ASKS_ABOUT_A_MODEL, ErrorKind.INVALID],  # the last is for a server that has only routed workers
    ),
]
SECTION = Section("tgi", routes.PROTOCOL, ERROR_FORM, _OPERATIONS)
