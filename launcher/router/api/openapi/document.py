"""The OpenAPI document, but for the part that follows the config, which `routes.py` adds."""

from collections import defaultdict
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any, NamedTuple

from launcher.router.api.openapi.operation import JSON, ErrorForm, Operation, Parameter, Reply, Section
from launcher.router.api.openapi.protocols import anthropic, openai, operator, pages, responses, retrieval, tgi, vllm
from launcher.router.api.openapi.schemas import json_schemas
from launcher.router.api.protocol import Json
from launcher.router.api.statuses import STATUSES
from launcher.router.requests.errors import ErrorKind, RequestError
from shard_proto import VERSION

_SECTIONS = (
    openai.SECTION,
    responses.SECTION,
    anthropic.SECTION,
    retrieval.SECTION,
    tgi.SECTION,
    vllm.SECTION,
    *operator.SECTIONS,
    *pages.SECTIONS,
)
_INTRODUCTION = """\
An LLM inference server that speaks the protocols of OpenAI, Anthropic, Cohere, TGI and vLLM.

- In a request, a field that is null counts as left out. An unknown field is ignored, unless it would change the result
  or is a misspelling of a known one. The server's config has further limits, and the defaults for sampling.
- A later release may add fields to an answer.
- The schema of a `text/event-stream` is that of one event. Comment lines keep a waiting stream alive, and an error
  after the stream has begun comes as an event.
- A request that names the model of a routed worker is passed to that worker, also on a path that is not listed here,
  and the answer is the worker's own.
"""
_TAGS = {
    "openai": "OpenAI's chats, completions and models, with vLLM's extra fields.",
    "responses": "OpenAI's Responses API, without stored state.",
    "anthropic": "Anthropic's Messages API.",
    "retrieval": "Embeddings as OpenAI's, and reranking as Cohere's and Jina's.",
    "tgi": "The routes of Text Generation Inference, and of SageMaker.",
    "vllm": "vLLM's own routes.",
    "monitoring": "Health, status, metrics, incidents, and a client's own rights.",
    "admin": "Commands for replicas and reloads. They need a key with admin rights, or loopback where no key is set.",
    "pages": "The status page, and this description.",
}
_SECURITY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer", "description": "`server.api_key`, or one of the named keys."},
    "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key", "description": "The same, for Anthropic's SDK."},
}
_REASONS = {
    ErrorKind.INVALID: "The request is wrong, or its model has another task. The message names the field.",
    ErrorKind.UNAUTHORIZED: "The API key is missing or wrong.",
    ErrorKind.FORBIDDEN: "This client or its key may not do that.",
    ErrorKind.NOT_FOUND: "The server has nothing of that name.",
    ErrorKind.TOO_LARGE: "The body is too large, or too costly to prepare.",
    ErrorKind.OVERLOADED: "The server is full, or the key is at its limit. The message names the limit.",
    ErrorKind.FAILED: "The request crashes shards, or the server failed on it. Do not send it again.",
    ErrorKind.UNAVAILABLE: "The server is starting or stopping, or the model has failed.",
}
_RETRY_AFTER = {"Retry-After": "The seconds to wait before another try."}


class _Described(NamedTuple):
    section: Section
    operation: Operation
    replies: dict[int, Reply]  # with the refusals


def document() -> Json:
    described = [
        _Described(section, operation, {**_refusals(section, operation), **operation.replies})
        for section in _SECTIONS
        for operation in section.operations
    ]
    schemas, components = json_schemas(type_ for each in described for type_ in _types_in(each))
    paths: defaultdict[str, Json] = defaultdict(dict)
    for each in described:
        paths[each.operation.path][each.operation.method.lower()] = _operation_object(each, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "shardkeeper", "version": VERSION, "description": _INTRODUCTION},
        "tags": [{"name": name, "description": description} for name, description in _TAGS.items()],
        "paths": paths,
        "components": {"securitySchemes": _SECURITY_SCHEMES, "schemas": components},
    }


def _needs_key(section: Section, operation: Operation) -> bool:
    return not operation.is_keyless and operation.path not in section.protocol.paths_without_key


def _refusals(section: Section, operation: Operation) -> dict[int, Reply]:
    kinds = set(operation.refusals)
    if _needs_key(section, operation):
        kinds |= {ErrorKind.UNAUTHORIZED, ErrorKind.OVERLOADED}
    if section.protocol.needs_admin:
        kinds.add(ErrorKind.FORBIDDEN)
    refusals: dict[int, Reply] = {}
    for kind in kinds:
        for form in operation.error_forms or [section.error_form]:
            _add_refusal(refusals, kind, form)
    # The connection refuses these before it looks at the path, so they have no protocol's own form.
    _add_refusal(refusals, ErrorKind.OVERLOADED, openai.ERROR_FORM)
    too_large = Reply("The headers are too large.", {JSON: openai.ERROR_FORM.type})
    return {**refusals, HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE: too_large}


def _add_refusal(refusals: dict[int, Reply], kind: ErrorKind, form: ErrorForm) -> None:
    status = form.format(RequestError(kind, "")).status
    body = refusals[status].types[JSON] | form.type if status in refusals else form.type
    headers = _RETRY_AFTER if "retry-after" in STATUSES[kind].headers else {}
    refusals[status] = Reply(_REASONS[kind], {JSON: body}, headers)


def _types_in(described: _Described) -> Iterator[Any]:
    if described.operation.body:
        yield described.operation.body
    for parameter in described.operation.parameters:
        yield parameter.type
    for reply in described.replies.values():
        yield from reply.types.values()


def _operation_object(described: _Described, schemas: dict[Any, Json]) -> Json:
    section, operation, replies = described
    result: Json = {"operationId": operation.id, "tags": [section.tag], "summary": operation.summary}
    if operation.description:
        result["description"] = operation.description
    if not _needs_key(section, operation):
        result["security"] = []
    if operation.parameters:
        result["parameters"] = [_parameter_object(each, operation.path, schemas) for each in operation.parameters]
    if operation.body:
        content = {JSON: {"schema": schemas[operation.body], "example": operation.example}}
        result["requestBody"] = {"required": True, "content": content}
    result["responses"] = {
        str(status): _response_object(reply, schemas, has_body=operation.method != "HEAD")
        for status, reply in sorted(replies.items())
    }
    return result


def _parameter_object(parameter: Parameter, path: str, schemas: dict[Any, Json]) -> Json:
    is_in_path = f"{{{parameter.name}}}" in path
    return {
        "name": parameter.name,
        "in": "path" if is_in_path else "query",
        "required": is_in_path,
        "description": parameter.description,
        "schema": schemas[parameter.type],
    }


def _response_object(reply: Reply, schemas: dict[Any, Json], *, has_body: bool) -> Json:
    result: Json = {"description": reply.description}
    if reply.headers:
        text = {"type": "string"}
        result["headers"] = {name: {"description": said, "schema": text} for name, said in reply.headers.items()}
    if reply.types and has_body:
        result["content"] = {media_type: {"schema": schemas[each]} for media_type, each in reply.types.items()}
    return result
