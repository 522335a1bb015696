"""The methods of the Inference service. Each takes its request as bytes, since even parsing one can be costly."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import Message

from launcher.router.answers.answer import Answer
from launcher.router.answers.events import Delta, Event, Finish, merge_calls
from launcher.router.answers.record import Record
from launcher.router.api.grpc import messages
from launcher.router.api.grpc.errors import CallContext, abort
from launcher.router.intake.directory import check_is_a_model_for
from launcher.router.pooling.call import PoolingCall
from launcher.router.pooling.service import pooling
from launcher.router.requests.errors import ErrorKind, Limit, RequestError
from launcher.router.requests.key import NOBODY
from launcher.router.requests.memory import Charge
from launcher.router.requests.preparation import ReadRequest
from launcher.router.requests.request import Caller
from launcher.router.service import Incoming, InferenceService
from shard_proto.v1 import inference_pb2 as api

SERVICE_NAME = api.DESCRIPTOR.services_by_name["Inference"].full_name
_FINISH_REASONS = {Finish.LENGTH: "length", Finish.TOOL_CALLS: "tool_calls"}
_BYTES_HELD_FOR_A_NUMBER = 12  # in the response, in its bytes, and in gRPC's copy of those


class InferenceMethods:
    """gRPC cancels a method when its client leaves or its deadline passes, and that withdraws the request."""

    def __init__(self, service: InferenceService) -> None:
        self._service = service

    def handler(self) -> Any:
        def serialize(message: Any) -> bytes:
            return bytes(message.SerializeToString())

        whole: Any = grpc.unary_unary_rpc_method_handler
        streamed: Any = grpc.unary_stream_rpc_method_handler
        methods = {
            "Generate": whole(self._generate, response_serializer=serialize),
            "GenerateStream": streamed(self._generate_stream, response_serializer=serialize),
            "Embed": whole(self._embed, response_serializer=serialize),
            "Rerank": whole(self._rerank, response_serializer=serialize),
            "Tokenize": whole(self._tokenize, response_serializer=serialize),
            "GetInfo": whole(self._get_info, response_serializer=serialize),
            "GetStatus": whole(self._get_status, response_serializer=serialize),
        }
        return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)

    async def _generate(self, body: bytes, context: CallContext) -> api.GenerateResponse:
        async with self._answering(messages.read_whole, body, context) as answer:
            gatherer = _Gatherer(answer)
            async for events in answer.batches():
                gatherer.add(events)
            return gatherer.take()

    async def _generate_stream(self, body: bytes, context: CallContext) -> None:
        # It writes instead of yielding: a generator that is abandoned between yields is closed only when collected.
        async with self._answering(messages.read_stream, body, context) as answer:
            gatherer = _Gatherer(answer)
            async for event in answer.seen_events():
                gatherer.add([event])
            if gatherer.take().finish_reason:  # the client had every token, and still gets the end of the answer
                await self._write(context, gatherer.take())
            async for events in answer.batches():
                if gatherer.add(events):
                    await self._write(context, gatherer.take())

    async def _embed(self, body: bytes, context: CallContext) -> api.EmbedResponse:
        async with (
            self._receiving(api.EmbedRequest, body, context) as incoming,
            pooling(self._service, "embed", messages.read_embed, incoming) as (call, form),
        ):
            context.set_trailing_metadata([("x-request-id", incoming.caller.request_id or call.inputs.id)])
            response = api.EmbedResponse(usage=_usage_of(call))
            embeddings = [response.embeddings.add() for _ in call.inputs.submits]
            with incoming.charge.for_a_while(_BYTES_HELD_FOR_A_NUMBER * form.dimensions * len(embeddings)):
                async for index, pooled in call.vectors():
                    embeddings[index].values[:] = form.apply(pooled)
            return response

    async def _rerank(self, body: bytes, context: CallContext) -> api.RerankResponse:
        async with (
            self._receiving(api.RerankRequest, body, context) as incoming,
            pooling(self._service, "rerank", messages.read_rerank, incoming) as (call, ranking),
        ):
            context.set_trailing_metadata([("x-request-id", incoming.caller.request_id or call.inputs.id)])
            response = api.RerankResponse(usage=_usage_of(call))
            for index, relevance in ranking.best_first(await call.scores()):
                response.results.add(index=index, relevance_score=relevance)
            return response

    async def _tokenize(self, body: bytes, context: CallContext) -> api.TokenizeResponse:
        async with self._receiving(api.TokenizeRequest, body, context) as incoming:
            return await self._service.prepare(messages.tokenize, incoming)

    async def _get_info(self, body: bytes, context: CallContext) -> api.Info:
        async with self._receiving(api.GetInfoRequest, body, context) as incoming:
            model = self._service.describe(messages.name_in(api.GetInfoRequest, body), incoming.caller.key)
            check_is_a_model_for(model, task=None)
        return model.info

    async def _get_status(self, _body: bytes, _context: CallContext) -> api.Status:
        return self._service.health.status

    async def _write(self, context: CallContext, response: api.GenerateResponse) -> None:
        timeout = self._service.config.server.client_timeout
        try:
            async with asyncio.timeout(timeout):
                await context.write(response)
        except TimeoutError:
            problem = f"the client read nothing for {Limit.CLIENT_TIMEOUT} ({timeout:g} s)"
            raise RequestError(ErrorKind.INVALID, problem, limit=Limit.CLIENT_TIMEOUT) from None

    @asynccontextmanager
    async def _receiving(self, kind: type[Message], body: bytes, context: CallContext) -> AsyncIterator[Incoming]:
        """Also turns a RequestError into the call's status."""
        headers = dict(context.invocation_metadata())
        key = NOBODY
        try:
            key = self._service.keys.identify(headers)
            with closing(Charge(self._service.memory)) as charge:
                charge.add(len(body))
                incoming = Incoming(body, Caller.from_headers(headers, key), Record(), charge, SERVICE_NAME)
                yield incoming._replace(model=await self._service.name_in(incoming, partial(messages.name_in, kind)))
        except RequestError as error:
            self._service.metrics.note_error(error, SERVICE_NAME, key)
            await abort(context, error)

    @asynccontextmanager
    async def _answering(self, read: ReadRequest, body: bytes, context: CallContext) -> AsyncIterator[Answer]:
        async with (
            self._receiving(api.GenerateRequest, body, context) as incoming,
            self._service.answer(read, incoming) as answer,
        ):
            context.set_trailing_metadata([("x-request-id", incoming.caller.request_id or answer.call.id)])
            yield answer


def _usage_of(call: PoolingCall) -> api.Usage:
    return api.Usage(prompt_tokens=call.inputs.tokens, total_tokens=call.inputs.tokens)


class _Gatherer:
    """Makes a response of the events since the last one."""

    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._completion_tokens = 0
        self._reasoning_tokens = 0
        self._finish: Finish | None = None
        self._response = api.GenerateResponse()
        self._deltas: list[Delta] = []

    def add(self, events: Iterable[Event]) -> bool:
        """Returns whether it now has any token."""
        for event in events:
            if isinstance(event, Delta):
                self._deltas.append(event)
                self._response.token_ids.append(event.token)
                if event.logprobs is not None:
                    self._response.logprobs.append(event.logprobs)
                self._completion_tokens += 1
                self._reasoning_tokens += event.is_reasoning
                self._finish = event.finish
        return bool(self._deltas)

    def take(self) -> api.GenerateResponse:
        response = self._response
        deltas = self._deltas
        response.text = "".join([delta.text for delta in deltas])
        response.reasoning = "".join([delta.reasoning for delta in deltas])
        for call in merge_calls([call for delta in deltas for call in delta.calls]):
            response.tool_calls.add(index=call.number, id=call.id, name=call.name, arguments=call.arguments)
        response.position = self._completion_tokens - len(deltas)
        if self._finish:
            response.finish_reason = _FINISH_REASONS.get(self._finish, "stop")
            response.usage.CopyFrom(self._usage())
        self._response = api.GenerateResponse()
        self._deltas = []
        return response

    def _usage(self) -> api.Usage:
        prompt_tokens = self._answer.call.prompt_tokens
        return api.Usage(
            prompt_tokens=prompt_tokens,
            completion_tokens=self._completion_tokens,
            total_tokens=prompt_tokens + self._completion_tokens,
            cached_tokens=self._answer.cached_tokens,
            reasoning_tokens=self._reasoning_tokens,
        )
