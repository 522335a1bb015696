"""The one request that every protocol translates onto, and the rules for its values."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from pydantic import Field, Strict

from launcher.router.requests.key import ANYONE, Key
from launcher.router.requests.validation import AcceptWholeFloat, Body, also_takes, at_most
from launcher.text.grammar import Format
from launcher.text.stream import StopText
from launcher.text.template import USUAL_OPTIONS, PromptOptions
from launcher.text.tools import Tools
from shard_proto.v1.engine_pb2 import Crop

MAX_LOGPROBS = 20
MAX_STOPS = 256  # server.max_stop_sequences may be at most this
MAX_STOP_LENGTH = 256
MAX_CHOICES = 128
MAX_TOOLS = 128
MAX_BIASES = 2048
MAX_MESSAGES = 4096
MAX_MESSAGE_PARTS = 1 << 16  # of all messages together: their parts of content, and their tool calls
MAX_CALL_TOKENS = 1 << 23  # the prompts of all choices together
MAX_INT32 = 2**31 - 1

_HARMLESS_HEADER = re.compile(r"[\w.:=/+-]{1,128}", re.ASCII)


def _string_as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


TokenCount = Annotated[int, Field(ge=1, le=MAX_INT32), AcceptWholeFloat]
TokenCountOrZero = Annotated[int, Field(ge=0, le=MAX_INT32), AcceptWholeFloat]
TopCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS), AcceptWholeFloat]
Priority = Annotated[int, Field(ge=-(2**63), lt=2**63), AcceptWholeFloat]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
Stops = Annotated[list[Stop], at_most(MAX_STOPS), also_takes(Stop, _string_as_list)]
TokenIds = Annotated[list[Annotated[int, Field(ge=0, le=MAX_INT32)]], Field(fail_fast=True)]
_TokenIdKey = Annotated[int, Strict(False)]  # a key in JSON is always a string
_KEYS_ARE_TOKEN_IDS = Field(json_schema_extra={"propertyNames": {"pattern": "^[0-9]+$"}})
_Bias = Annotated[float, Field(ge=-100, le=100)]


class Parameters(Body):
    """How tokens are drawn and when the answer ends, under OpenAI's and vLLM's names."""

    max_tokens: TokenCount | None = None
    min_tokens: TokenCountOrZero = 0
    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1, le=MAX_INT32), AcceptWholeFloat] = 0  # 0 and -1 both turn it off
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64), AcceptWholeFloat] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Annotated[dict[_TokenIdKey, _Bias], at_most(MAX_BIASES), _KEYS_ARE_TOKEN_IDS] = {}  # noqa: RUF012
    stop: Stops = []  # noqa: RUF012
    stop_token_ids: Annotated[TokenIds, at_most(MAX_STOPS)] = []  # noqa: RUF012
    ignore_eos: bool = False


@dataclass(frozen=True)
class Chat:
    # As chat templates take them: a role, a content, and perhaps reasoning_content, tool_calls or a tool_call_id. A
    # content is text, or a list of {"type": "text", "text": ...} and {"type": "image"}. A call's arguments are an
    # object, and not JSON text.
    messages: Sequence[Mapping[str, Any]]
    tools: Tools | None = None
    images: Sequence[bytes | str] = ()  # the content of a file, or a URL, for each image part in order
    options: PromptOptions = USUAL_OPTIONS


Prompt = str | Sequence[int] | Chat


class Encoding(NamedTuple):
    """How a prompt is to become tokens."""

    add_special_tokens: bool | None = None  # by default to a text, but not to a chat, whose template writes its own
    truncate: int | None = None  # only so many tokens count
    keeps_start: bool = False  # of a prompt that is truncated


USUAL_ENCODING = Encoding()


class Encoded(NamedTuple):
    """A prompt as a shard takes it."""

    tokens: list[int]
    crops: Sequence[Crop] = ()


@dataclass(frozen=True)
class Request:
    """What one call asks for: `n` choices for each prompt in turn. A call has at most one chat."""

    id_prefix: str
    prompts: Sequence[Prompt]
    parameters: Parameters
    n: int = 1
    style: Any = None  # how its protocol is to spell the answer; it must be small, and fit to be pickled
    logprobs: int | None = None  # how many alternatives to report beside each token; with None, no logprobs at all
    model: str | None = None
    default_max_tokens: int | None = None  # for a protocol whose default is not the rest of the context
    format: Format | None = None
    echo: bool = False  # the answer repeats the prompt's text
    score_prompt: bool = False
    stop_text: StopText = StopText.LEFT_OUT
    shows_special_tokens: bool = False
    separates_reasoning: bool | None = None  # with None, model.reasoning decides
    clamps_max_tokens: bool = False  # to what the prompt leaves; agents ask for as much as their own vendor allows
    encoding: Encoding = USUAL_ENCODING
    cache_salt: str = ""
    priority: int | None = None
    resumed: Sequence[Sequence[int]] = ()  # for each choice, the tokens that the client has from a stream that broke

    @property
    def chat(self) -> Chat | None:
        return self.prompts[0] if isinstance(self.prompts[0], Chat) else None

    @property
    def offered_tools(self) -> Tools | None:
        """The tools that the model may call in its answer."""
        tools = self.chat.tools if self.chat else None
        if tools is None or tools.choice == "none":
            return None
        return tools


class Caller(NamedTuple):
    """What a client's headers say about its request."""

    request_id: str | None = None
    traceparent: str | None = None
    key: Key = ANYONE

    @property
    def log_fields(self) -> dict[str, str]:
        request_id = {"client_request_id": self.request_id} if self.request_id else {}
        return self.key.log_fields | request_id

    @classmethod
    def from_headers(cls, headers: Mapping[str, Any], key: Key) -> "Caller":
        return cls(_harmless_header(headers, "x-request-id"), _harmless_header(headers, "traceparent"), key)


def _harmless_header(headers: Mapping[str, Any], name: str) -> str | None:
    """The header's value, if it is safe to repeat in a log and in a response."""
    value = str(headers.get(name, ""))
    return value if _HARMLESS_HEADER.fullmatch(value) else None
