"""The methods of the Inference service, and their messages."""

import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from launcher.router.api.grpc.errors import CallContext, errors_as_status
from launcher.router.requests.constraints import regex_format, schema_format
from launcher.router.requests.errors import invalid
from launcher.router.requests.job import Job, OutputToken, collect, stream_tokens
from launcher.router.requests.request import MAX_LOGPROBS, MAX_MESSAGES, Caller, Chat, Parameters, Prompt, Request
from launcher.router.service import InferenceService
from launcher.text.grammar import Format
from shard_proto import VERSION
from shard_proto.v1 import inference_pb2 as api
from shard_proto.v1.inference_pb2_grpc import InferenceServicer


class InferenceMethods(InferenceServicer):
    """gRPC cancels a method when its client leaves or its deadline passes, and that withdraws the request."""

    def __init__(self, service: InferenceService) -> None:
        self._service = service

    async def Generate(self, request: api.GenerateRequest, context: CallContext) -> api.GenerateResponse:
        async with self._generating(request, context) as job:
            all_tokens = await collect([job])
            return _response(job, all_tokens[job])

    async def GenerateStream(self, request: api.GenerateRequest, context: CallContext) -> None:  # type: ignore[override]
        # It writes instead of yielding: a generator that is abandoned between yields is closed only when collected.
        async with self._generating(request, context) as job:
            async for new_tokens in stream_tokens([job]):
                if new_tokens:
                    await context.write(_response(job, new_tokens[job]))

    async def Tokenize(self, request: api.TokenizeRequest, context: CallContext) -> api.TokenizeResponse:
        async with errors_as_status(context):
            encoded = await self._service.model.encode(_read_prompt(request), self._service.config.server)
        return api.TokenizeResponse(token_ids=encoded.tokens)

    async def GetInfo(self, request: api.GetInfoRequest, context: CallContext) -> api.Info:
        async with errors_as_status(context):
            model = self._service.model
        plan = model.plan
        return api.Info(
            model=model.name,
            version=VERSION,
            max_context=plan.max_context,
            vocab_size=plan.model.vocab_size,
            device=plan.device,
            dtype=plan.replicas[0].dtype,
            has_chat_template=bool(plan.model.chat_template),
            takes_images=model.takes_images,
        )

    async def GetStatus(self, request: api.GetStatusRequest, context: CallContext) -> api.Status:
        return self._service.view.status

    @asynccontextmanager
    async def _generating(self, message: api.GenerateRequest, context: CallContext) -> AsyncIterator[Job]:
        caller = Caller.from_headers(dict(context.invocation_metadata()))
        async with errors_as_status(context):
            request = _read_request(message)
            async with self._service.generate([request], caller) as (job,):
                context.set_trailing_metadata([("x-request-id", caller.request_id or request.id)])
                yield job


def _read_request(message: api.GenerateRequest) -> Request:
    parameters = _read_parameters(message)
    if not 0 <= message.logprobs <= MAX_LOGPROBS:
        raise invalid("logprobs", f"should be from 0 to {MAX_LOGPROBS}, got {message.logprobs}")
    answer_format = _read_format(message)
    return Request(
        id=f"grpc-{uuid.uuid4().hex}",
        prompt=_read_prompt(message),
        parameters=parameters,
        logprobs=message.logprobs if message.HasField("logprobs") else None,
        model=message.model or None,
        format=answer_format,
    )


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


def _response(job: Job, tokens: Sequence[OutputToken]) -> api.GenerateResponse:
    response = api.GenerateResponse(
        text="".join(token.text for token in tokens),
        token_ids=[token.id for token in tokens],
        logprobs=[token.logprobs for token in tokens if token.logprobs is not None],
        finish_reason=tokens[-1].finish_reason,
    )
    if response.finish_reason:
        response.usage.prompt_tokens = len(job.prompt)
        response.usage.completion_tokens = len(job.generated)
        response.usage.total_tokens = len(job.prompt) + len(job.generated)
    return response
