"""The gRPC Inference service, with health checking and reflection."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from launcher.router.api.security import Certificate, check_key
from launcher.router.requests.errors import RequestError, invalid
from launcher.router.requests.job import Job, Piece, collect, follow
from launcher.router.requests.request import (
    MAX_LOGPROBS,
    MAX_MESSAGES,
    Caller,
    Chat,
    Parameters,
    Prompt,
    Request,
    regex_format,
    schema_format,
)
from launcher.router.service import Service
from shard_proto import VERSION
from shard_proto.causes import Cause
from shard_proto.child import EXIT_TEMPORARY, Fault
from shard_proto.v1 import inference_pb2 as api
from shard_proto.v1.inference_pb2_grpc import InferenceServicer, add_InferenceServicer_to_server

_NAME = api.DESCRIPTOR.services_by_name["Inference"].full_name
_Context = Any  # grpc.aio.ServicerContext, which is generic only in its stubs


class GrpcServer:
    def __init__(self, service: Service, address: str, certificate: Certificate | None) -> None:
        self._service = service
        options = {
            "grpc.so_reuseport": 0,  # by default a second server would share the port in silence
            "grpc.max_receive_message_length": service.config.server.max_request_bytes,
            # By default gRPC cancels calls in a large burst, but admission is server.max_queue's job.
            "grpc.server.max_pending_requests": 1 << 20,
            "grpc.server.max_pending_requests_hard_limit": 1 << 20,
        }
        self._server = grpc.aio.server(options=list(options.items()), interceptors=[_Guard(service)])
        self._health = health.aio.HealthServicer()
        self._published: bool | None = None
        self._publishing: set[asyncio.Task[None]] = set()
        add_InferenceServicer_to_server(_Inference(service), self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection([_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)
        try:
            if certificate:
                self._server.add_secure_port(address, certificate.for_grpc)
            else:
                self._server.add_insecure_port(address)
        except RuntimeError:
            raise Fault(Cause.PORT_IN_USE, f"cannot listen for gRPC on {address}", EXIT_TEMPORARY) from None

    async def start(self) -> None:
        await self._publish()
        await self._server.start()

    async def stop(self, grace: float) -> None:
        await self._server.stop(grace)

    def publish_health(self) -> None:
        if self._service.healthy != self._published:
            self._publishing.add(task := asyncio.create_task(self._publish()))
            task.add_done_callback(self._publishing.discard)

    async def _publish(self) -> None:
        self._published, states = self._service.healthy, health_pb2.HealthCheckResponse
        for name in ("", _NAME):
            await self._health.set(name, states.SERVING if self._published else states.NOT_SERVING)


class _Guard(grpc.aio.ServerInterceptor):
    """Everything but health needs the API key."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        try:
            if not details.method.startswith(f"/{health.SERVICE_NAME}/"):
                check_key(self._service.config.server, dict(details.invocation_metadata).get("authorization", ""))
        except RequestError as error:
            return grpc.stream_stream_rpc_method_handler(partial(_abort, error))
        return await continuation(details)


async def _abort(error: RequestError, _: object, context: _Context) -> None:
    await context.abort(error.kind.value.grpc, str(error)[:2000])


@asynccontextmanager
async def _errors_as_status(context: _Context) -> AsyncIterator[None]:
    try:
        yield
    except RequestError as error:
        await _abort(error, None, context)


class _Inference(InferenceServicer):
    """gRPC cancels a handler when its client leaves or its deadline passes, and that withdraws the request."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def Generate(self, request: api.GenerateRequest, context: _Context) -> api.GenerateResponse:
        async with self._generating(request, context) as job:
            return _response(job, (await collect([job]))[job])

    async def GenerateStream(self, request: api.GenerateRequest, context: _Context) -> None:  # type: ignore[override]
        # Writing, not yielding: a generator that is abandoned between yields is only closed when it is collected.
        async with self._generating(request, context) as job:
            async for found in follow([job]):
                if found:
                    await context.write(_response(job, found[job]))

    async def Tokenize(self, request: api.TokenizeRequest, context: _Context) -> api.TokenizeResponse:
        async with _errors_as_status(context):
            encoded = await self._service.generation.encode(_prompt(request), self._service.config.server)
        return api.TokenizeResponse(token_ids=encoded.tokens)

    async def GetInfo(self, request: api.GetInfoRequest, context: _Context) -> api.Info:
        async with _errors_as_status(context):
            plan = self._service.generation.plan
        return api.Info(
            model=plan.model.name,
            version=VERSION,
            max_context=plan.max_context,
            vocab_size=plan.model.vocab_size,
            device=plan.device,
            dtype=plan.replicas[0].dtype,
            has_chat_template=bool(plan.model.chat_template),
            takes_images=plan.model.HasField("vision"),
        )

    async def GetStatus(self, request: api.GetStatusRequest, context: _Context) -> api.Status:
        return self._service.view.status

    @asynccontextmanager
    async def _generating(self, request: api.GenerateRequest, context: _Context) -> AsyncIterator[Job]:
        caller = Caller.from_headers(dict(context.invocation_metadata()))
        async with _errors_as_status(context), self._service.generate([_translate(request)], caller) as (job,):
            context.set_trailing_metadata([("x-request-id", caller.request_id or job.request.id)])
            yield job


def _prompt(request: api.GenerateRequest | api.TokenizeRequest) -> Prompt:
    if len(request.messages) > MAX_MESSAGES:
        raise invalid("messages", f"should have at most {MAX_MESSAGES} entries, not {len(request.messages)}")
    messages = [{"role": message.role, "content": _content(message)} for message in request.messages]
    chat = Chat(messages, images=[image for message in request.messages for image in message.images])
    forms: list[Prompt] = [request.prompt, list(getattr(request, "token_ids", ())), chat if messages else ""]
    if len(given := [form for form in forms if form]) != 1:
        raise invalid("prompt", f"give exactly one of prompt, token_ids and messages, not {len(given)}")
    return given[0]


def _content(message: api.ChatMessage) -> Any:
    images = [{"type": "image"}] * len(message.images)
    return [*images, {"type": "text", "text": message.content}] if images else message.content


def _translate(request: api.GenerateRequest) -> Request:
    given = {field.name: value for field, value in request.ListFields() if field.name in Parameters.model_fields}
    parameters = Parameters.parse(given | {"stop": list(request.stop), "logit_bias": dict(request.logit_bias)})
    if not 0 <= request.logprobs <= MAX_LOGPROBS:
        raise invalid("logprobs", f"should be from 0 to {MAX_LOGPROBS}, got {request.logprobs}")
    logprobs = request.logprobs if request.HasField("logprobs") else None
    kind = request.WhichOneof("constraint")
    wanted = (regex_format if kind == "regex" else schema_format)(kind, getattr(request, kind)) if kind else None
    return Request(
        f"grpc-{uuid.uuid4().hex}", _prompt(request), parameters, logprobs, request.model or None, format=wanted
    )


def _response(job: Job, pieces: Sequence[Piece]) -> api.GenerateResponse:
    response = api.GenerateResponse(
        text="".join(piece.text for piece in pieces),
        token_ids=[piece.token for piece in pieces],
        logprobs=[piece.logprobs for piece in pieces if piece.logprobs is not None],
        finish_reason=pieces[-1].finish_reason,
    )
    if response.finish_reason:
        prompt, completion = len(job.prompt), len(job.generated)
        response.usage.CopyFrom(
            api.Usage(prompt_tokens=prompt, completion_tokens=completion, total_tokens=prompt + completion)
        )
    return response
