"""OpenAI's routes, under /v1."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from fastapi import APIRouter, Response

from launcher.router.api.exchange import KEEP_ALIVE, Exchange, sse_event
from launcher.router.api.openai.answers import ChatAnswer, CompletionAnswer, OpenAIAnswer
from launcher.router.api.openai.bodies import ChatBody, CompletionBody
from launcher.router.api.openai.errors import format_error
from launcher.router.api.protocol import HttpProtocol, Json
from launcher.router.requests.job import Job, OutputToken, collect, stream_tokens
from launcher.router.requests.served_model import ServedModel
from launcher.router.service import InferenceService

_END_OF_STREAM = b"data: [DONE]\n\n"


def _routes(service: InferenceService) -> APIRouter:
    router = APIRouter(prefix="/v1")
    exchange = partial(Exchange, max_body_bytes=service.config.server.max_request_bytes, format_error=format_error)
    started_at = int(time.time())

    @router.get("/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [_describe_model(service.model, started_at)]}

    @router.get("/models/{name:path}")
    async def retrieve_model(name: str) -> Json:
        service.model.check_name(name)
        return _describe_model(service.model, started_at)

    @router.post("/completions")
    async def completions() -> Response:
        return exchange(partial(_generate, service, CompletionBody, CompletionAnswer))

    @router.post("/chat/completions")
    async def chat_completions() -> Response:
        return exchange(partial(_generate, service, ChatBody, ChatAnswer))

    return router


PROTOCOL = HttpProtocol(_routes, format_error)


def _describe_model(model: ServedModel, created: int) -> Json:
    return {
        "id": model.name,
        "object": "model",
        "created": created,
        "owned_by": "shardkeeper",
        "max_model_len": model.plan.max_context,
    }


async def _generate(
    service: InferenceService,
    body_type: type[CompletionBody | ChatBody],
    answer_type: type[OpenAIAnswer[Any]],
    exchange: Exchange,
    data: Any,
) -> None:
    body = body_type.parse(data)
    requests = body.requests()
    exchange.set_request_id(requests[0].id)
    async with service.generate(requests, exchange.caller) as jobs:
        answer = answer_type(jobs, body)
        if body.stream:
            await _send_stream(exchange, answer, jobs)
        else:
            await _send_whole(exchange, answer, jobs)


async def _send_whole(exchange: Exchange, answer: OpenAIAnswer[Any], jobs: Sequence[Job]) -> None:
    all_tokens = await collect(jobs)
    if jobs[0].request.logprobs is None:
        whole = answer.whole(all_tokens)
    else:  # serialising the alternatives of thousands of tokens takes a while
        whole = await asyncio.to_thread(answer.whole, all_tokens)
    await exchange.reply(whole)


async def _send_stream(exchange: Exchange, answer: OpenAIAnswer[Any], jobs: Sequence[Job]) -> None:
    def events_for(new_tokens: Mapping[Job, Sequence[OutputToken]]) -> bytes:
        return b"".join(map(sse_event, answer.chunks(new_tokens)))

    scores_prompt = jobs[0].request.score_prompt
    await exchange.write(b"".join(map(sse_event, answer.opening_chunks())))
    async for new_tokens in stream_tokens(jobs):
        if scores_prompt:  # a job's first chunk serialises the alternatives of its whole prompt
            events = await asyncio.to_thread(events_for, new_tokens)
        else:
            events = events_for(new_tokens)
        await exchange.write(events or KEEP_ALIVE)
    closing = b"".join(map(sse_event, answer.closing_chunks()))
    await exchange.write(closing + _END_OF_STREAM, last=True)
