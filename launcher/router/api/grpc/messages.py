"""The requests of the Inference service, from their bytes. This may run in a helper."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

from google.protobuf.message import DecodeError

from launcher.router.requests.constraints import regex_format, schema_format
from launcher.router.requests.errors import ErrorKind, RequestError, invalid
from launcher.router.requests.preparation import Workbench
from launcher.router.requests.request import MAX_LOGPROBS, MAX_MESSAGES, Chat, Parameters, Prompt, Request
from launcher.text.grammar import Format
from shard_proto.v1 import inference_pb2 as api

_Message = TypeVar("_Message", api.GenerateRequest, api.TokenizeRequest)


def _read_request(_: Workbench, body: bytes, *, stream: bool) -> Request:
    message = _parse(api.GenerateRequest, body)
    parameters = _read_parameters(message)
    if not 0 <= message.logprobs <= MAX_LOGPROBS:
        raise invalid("logprobs", f"should be from 0 to {MAX_LOGPROBS}, got {message.logprobs}")
    if message.resume_token_ids and not stream:
        raise invalid("resume_token_ids", "is only for GenerateStream")
    answer_format = _read_format(message)
    return Request(
        id_prefix="grpc",
        prompts=[_read_prompt(message)],
        parameters=parameters,
        logprobs=message.logprobs if message.HasField("logprobs") else None,
        model=message.model or None,
        format=answer_format,
        resumed=[message.resume_token_ids],
    )


read_whole = partial(_read_request, stream=False)
read_stream = partial(_read_request, stream=True)


def tokenize(bench: Workbench, body: bytes) -> api.TokenizeResponse:
    return api.TokenizeResponse(token_ids=bench.encode(_read_prompt(_parse(api.TokenizeRequest, body))).tokens)


def _parse(kind: type[_Message], body: bytes) -> _Message:
    try:
        return kind.FromString(body)
    except DecodeError:
        raise RequestError(ErrorKind.INVALID, f"the message is no valid {kind.__name__}") from None


def _read_parameters(message: api.GenerateRequest) -> Parameters:
    values = {field.name: value for field, value in message.ListFields() if field.name in Parameters.model_fields}
    # Validation is strict, and takes none of protobuf's own containers.
    values["stop"] = list(message.stop)
    values["logit_bias"] = dict(message.logit_bias)
    return Parameters.parse(values)


def _read_format(message: api.GenerateRequest) -> Format | None:
    if message.HasField("regex"):
        return regex_format("regex", message.regex)
    if message.HasField("json_schema"):
        return schema_format("json_schema", message.json_schema)
    return None


def _read_prompt(message: api.GenerateRequest | api.TokenizeRequest) -> Prompt:
    prompts: list[Prompt] = []
    if message.prompt:
        prompts.append(message.prompt)
    if isinstance(message, api.GenerateRequest) and message.token_ids:
        prompts.append(list(message.token_ids))
    if message.messages:
        prompts.append(_read_chat(message.messages))
    if len(prompts) != 1:
        raise invalid("prompt", f"give exactly one of prompt, token_ids and messages, not {len(prompts)}")
    return prompts[0]


def _read_chat(messages: Sequence[api.ChatMessage]) -> Chat:
    if len(messages) > MAX_MESSAGES:
        raise invalid("messages", f"should have at most {MAX_MESSAGES} entries, not {len(messages)}")
    turns = [{"role": message.role, "content": _template_content(message)} for message in messages]
    images = [image for message in messages for image in message.images]
    return Chat(turns, images=images)


def _template_content(message: api.ChatMessage) -> Any:
    if not message.images:
        return message.content
    image_parts = [{"type": "image"} for _ in message.images]
    return [*image_parts, {"type": "text", "text": message.content}]
