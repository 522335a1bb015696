"""The one request that every protocol translates onto, and the rules for its values."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, Self

import pydantic_core
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Strict, ValidationError, model_validator

from launcher.router.requests.errors import Kind, RequestError, invalid
from launcher.text.grammar import Format
from launcher.text.tools import Tools
from shard_proto.v1.engine_pb2 import Crop

MAX_LOGPROBS = 20
MAX_STOPS = 256  # server.max_stop_sequences may be at most this
MAX_JSON_VALUES = 1_000_000
MAX_CHOICES = 128
MAX_TOOLS = 128
MAX_BIASES = 2048
MAX_MESSAGES = 4096
MAX_STOP_LENGTH = 256


def parse_json(data: bytes, field: str) -> Any:
    """The parser holds the GIL, and takes its time per value. It refuses a nesting deeper than 200 itself."""
    if len(data) > MAX_JSON_VALUES and sum(map(data.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES:
        raise invalid(field, f"has more than {MAX_JSON_VALUES} commas and brackets")
    try:
        return pydantic_core.from_json(data)
    except ValueError as error:
        raise invalid(field, f"is not valid JSON: {error}") from None


def schema_format(field: str, schema: Any) -> Format:
    """From a JSON schema, or its text."""
    schema = parse_json(schema.encode(), field) if isinstance(schema, str) else schema
    if not isinstance(schema, dict):
        raise invalid(field, f"needs a JSON schema, which is an object, got {reprlib.repr(schema)}")
    return Format(field, schema)


def regex_format(field: str, pattern: Any) -> Format:
    if not isinstance(pattern, str):
        raise invalid(field, f"needs a regular expression, which is a string, got {reprlib.repr(pattern)}")
    return Format(field, pattern)


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _few(value: Any, limit: int) -> Any:
    if isinstance(value, list | dict) and len(value) > limit:
        raise ValueError(f"should have at most {limit} entries, not {len(value)}")
    return value


def at_most(limit: int) -> BeforeValidator:
    """Checked before the entries are, since validating a million of them would hold up every stream."""
    return BeforeValidator(lambda value: _few(value, limit))


Whole = BeforeValidator(_whole)
TokenCount = Annotated[int, Field(ge=1, le=2**31 - 1), Whole]
TopCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS), Whole]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
Stops = Annotated[list[Stop], at_most(MAX_STOPS), BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class Body(BaseModel):
    """Strict, because an option that is ignored or coerced changes the result in silence. A null means unset."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return (
            {key: value for key, value in _few(data, 100).items() if value is not None}
            if isinstance(data, dict)
            else data
        )

    @classmethod
    def parse(cls, data: Any) -> Self:
        if not isinstance(data, dict):
            raise RequestError(Kind.INVALID, "the body should be a JSON object")
        try:
            return cls.model_validate(data)
        except ValidationError as errors:
            error = errors.errors(include_url=False)[0]
        field = ".".join(str(part)[:64] for part in error["loc"]) or "body"
        if error["type"] in ("missing", "extra_forbidden"):
            raise invalid(field, "is required" if error["type"] == "missing" else "is not supported")
        reason = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
        raise invalid(field, f"{reason}, got {reprlib.repr(error['input'])}")


class Parameters(Body):
    max_tokens: TokenCount | None = None
    min_tokens: Annotated[int, Field(ge=0, le=2**31 - 1), Whole] = 0
    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1, le=2**31 - 1), Whole] = 0  # 0 and -1 both turn it off
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64), Whole] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Annotated[
        dict[Annotated[int, Strict(False)], Annotated[float, Field(ge=-100, le=100)]], at_most(MAX_BIASES)
    ] = {}
    stop: Stops = []
    ignore_eos: bool = False


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Mapping[str, Any]]
    tools: Tools | None = None
    images: Sequence[bytes | str] = ()  # a file or a URL for each image part, in order


class Encoded(NamedTuple):
    tokens: list[int]
    crops: Sequence[Crop] = ()


Prompt = str | Sequence[int] | Chat


class Caller(NamedTuple):
    """What a client's headers say about its request, for the log and the trace."""

    request_id: str | None = None
    traceparent: str | None = None

    @classmethod
    def from_headers(cls, headers: Mapping[str, Any]) -> "Caller":
        given = (str(headers.get(name, "")) for name in ("x-request-id", "traceparent"))
        return cls(*(value if re.fullmatch(r"[\w.:=/+-]{1,128}", value, re.ASCII) else None for value in given))


@dataclass(frozen=True)
class Request:
    id: str
    prompt: Prompt
    parameters: Parameters
    logprobs: int | None = None  # how many alternatives to report with each token's own
    model: str | None = None
    default_max_tokens: int | None = None  # for a protocol whose default is not the rest of the context
    format: Format | None = None
    score_prompt: bool = False
    keeps_stop: bool = False  # the text runs to the end of the token that completes a stop string
    truncate: int | None = None  # only so many of the prompt's last tokens count
