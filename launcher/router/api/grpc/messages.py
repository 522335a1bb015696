"""The requests of the Inference service, from their bytes. This may run in a helper."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, TypeVar

from google.protobuf.message import DecodeError, Message
from pydantic import Field

from launcher.router.pooling.fields import MAX_INPUTS, EmbedFields, RerankFields
from launcher.router.pooling.preparation import PreparedInputs, prepare_embedding, prepare_ranking
from launcher.router.pooling.results import Ranking, VectorForm
from launcher.router.requests.chats import (
    Effort,
    Function,
    TemplateKwargs,
    make_tools,
    parse_arguments,
    template_variables,
    tool_call,
)
from launcher.router.requests.constraints import regex_format, schema_format
from launcher.router.requests.errors import ErrorKind, RequestError, invalid
from launcher.router.requests.preparation import Workbench
from launcher.router.requests.request import (
    MAX_LOGPROBS,
    MAX_MESSAGE_PARTS,
    MAX_MESSAGES,
    MAX_TOOLS,
    Chat,
    Parameters,
    Prompt,
    Request,
)
from launcher.router.requests.validation import Body, parse_json
from launcher.text.grammar import Format
from launcher.text.template import PromptOptions
from shard_proto.v1 import inference_pb2 as api

_ONLY_FOR_CHATS = ("tools", "tool_choice", "reasoning_effort", "chat_template_kwargs")
_Message = TypeVar("_Message", bound=Message)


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
        prompts=[_with_chat_fields(_read_prompt(message), message)],
        parameters=parameters,
        logprobs=message.logprobs if message.HasField("logprobs") else None,
        model=message.model or None,
        format=answer_format,
        separates_reasoning=message.separate_reasoning if message.HasField("separate_reasoning") else None,
        priority=message.priority if message.HasField("priority") else None,
        resumed=[message.resume_token_ids],
    )


read_whole = partial(_read_request, stream=False)
read_stream = partial(_read_request, stream=True)


def tokenize(bench: Workbench, body: bytes) -> api.TokenizeResponse:
    message = _parse(api.TokenizeRequest, body)
    bench.model.check_name(message.model or None)
    return api.TokenizeResponse(token_ids=bench.encode(_read_prompt(message)).tokens)


def read_embed(bench: Workbench, body: bytes) -> tuple[PreparedInputs, VectorForm]:
    message = _parse(api.EmbedRequest, body)
    if bool(message.texts) == bool(message.token_ids):
        raise invalid("input", "give exactly one of texts and token_ids")
    _check_count("input", len(message.texts) + len(message.token_ids))
    inputs = [*message.texts, *(list(tokens.ids) for tokens in message.token_ids)]
    return prepare_embedding(bench, EmbedFields.parse(_set_fields(message, EmbedFields) | {"input": inputs}))


def read_rerank(bench: Workbench, body: bytes) -> tuple[PreparedInputs, Ranking]:
    message = _parse(api.RerankRequest, body)
    _check_count("documents", len(message.documents))
    texts = {"query": message.query, "documents": list(message.documents)}
    return prepare_ranking(bench, RerankFields.parse(_set_fields(message, RerankFields) | texts))


def name_in(kind: type[_Message], body: bytes) -> str | None:
    return getattr(_parse(kind, body), "model", "") or None


def _parse(kind: type[_Message], body: bytes) -> _Message:
    try:
        return kind.FromString(body)
    except DecodeError:
        raise RequestError(ErrorKind.INVALID, f"the message is no valid {kind.__name__}") from None


def _set_fields(message: Message, body: type[Body]) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields() if field.name in body.model_fields}


def _check_count(field: str, count: int) -> None:
    if count > MAX_INPUTS:
        raise invalid(field, f"should have at most {MAX_INPUTS} entries, not {count}")


def _read_parameters(message: api.GenerateRequest) -> Parameters:
    values = _set_fields(message, Parameters)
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
    parts = sum(len(message.images) + len(message.tool_calls) for message in messages)
    if parts > MAX_MESSAGE_PARTS:
        raise invalid("messages", f"have {parts} images and tool calls in all; the limit is {MAX_MESSAGE_PARTS}")
    images = [image for message in messages for image in message.images]
    return Chat(list(map(_read_turn, messages)), images=images)


def _read_turn(message: api.ChatMessage) -> dict[str, Any]:
    turn = {"role": message.role, "content": _template_content(message)}
    if message.reasoning:
        turn["reasoning_content"] = message.reasoning
    if message.role == "tool":
        turn["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        turn["tool_calls"] = [
            tool_call(call.id, call.name, parse_arguments(call.arguments)) for call in message.tool_calls
        ]
    return turn


class _ChatFields(Body):
    tools: Annotated[list[Function], Field(fail_fast=True)]
    reasoning_effort: Effort | None = None
    chat_template_kwargs: TemplateKwargs = {}


def _with_chat_fields(prompt: Prompt, message: api.GenerateRequest) -> Prompt:
    given = [name for name in _ONLY_FOR_CHATS if getattr(message, name)]
    if not given:
        return prompt
    if not isinstance(prompt, Chat):
        raise invalid(given[0], "needs messages")
    if len(message.tools) > MAX_TOOLS:
        raise invalid("tools", f"should have at most {MAX_TOOLS} entries, not {len(message.tools)}")
    fields = _ChatFields.parse(
        {
            "tools": list(map(_read_tool, message.tools)),
            "reasoning_effort": message.reasoning_effort or None,
            "chat_template_kwargs": _read_json(message.chat_template_kwargs, "chat_template_kwargs"),
        }
    )
    parallel = message.parallel_tool_calls or not message.HasField("parallel_tool_calls")
    tools = make_tools(fields.tools, message.tool_choice or "auto", parallel=parallel)
    options = PromptOptions(template_variables(fields.reasoning_effort, fields.chat_template_kwargs))
    return replace(prompt, tools=tools, options=options)


def _read_tool(tool: api.Tool) -> dict[str, Any]:
    parameters = _read_json(tool.parameters, "tools")
    return {"name": tool.name, "description": tool.description or None, "parameters": parameters, "strict": tool.strict}


def _read_json(text: str, field: str) -> Any:
    return parse_json(text.encode(), field) if text else None


def _template_content(message: api.ChatMessage) -> Any:
    if not message.images:
        return message.content
    image_parts = [{"type": "image"} for _ in message.images]
    return [*image_parts, {"type": "text", "text": message.content}]
