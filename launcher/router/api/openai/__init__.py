"""OpenAI's models, completions and chat completions."""

import asyncio
import time
from functools import partial
from typing import Any

from fastapi import APIRouter, Response

from launcher.router.api.exchange import KEEP_ALIVE, Exchange, event
from launcher.router.api.openai.answers import Answer, ChatAnswer, CompletionAnswer
from launcher.router.api.openai.bodies import ChatBody, CompletionBody
from launcher.router.requests.errors import RequestError
from launcher.router.requests.job import collect, follow
from launcher.router.service import Service


def describe_error(error: RequestError) -> tuple[int, Any]:
    codes = error.kind.value
    details = {"message": str(error), "type": codes.openai_type, "param": error.field, "code": error.kind.name.lower()}
    return codes.http, {"error": details}


def routes(service: Service) -> APIRouter:
    router, limit = APIRouter(prefix="/v1"), service.config.server.max_request_bytes
    created = int(time.time())

    def card() -> dict[str, Any]:
        plan = service.generation.plan
        return {
            "id": plan.model.name,
            "object": "model",
            "created": created,
            "owned_by": "shardkeeper",
            "max_model_len": plan.max_context,
        }

    @router.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card()]}

    @router.get("/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        service.generation.check_name(name)
        return card()

    @router.post("/completions")
    async def completions() -> Response:
        return Exchange(partial(_answer, service, CompletionBody, CompletionAnswer), limit, describe_error)

    @router.post("/chat/completions")
    async def chat() -> Response:
        return Exchange(partial(_answer, service, ChatBody, ChatAnswer), limit, describe_error)

    return router


async def _answer(
    service: Service,
    body_type: type[CompletionBody | ChatBody],
    answer_type: type[Answer[Any]],
    exchange: Exchange,
    data: Any,
) -> None:
    body = body_type.parse(data)
    requests = body.requests()
    exchange.identify(requests[0].id)
    async with service.generate(requests, exchange.caller) as jobs:
        answer = answer_type(jobs, body)
        if not body.stream:
            whole = partial(answer.whole, await collect(jobs))
            # Spelling out the alternatives of thousands of tokens takes a while.
            await exchange.reply(whole() if requests[0].logprobs is None else await asyncio.to_thread(whole))
            return
        await exchange.write(b"".join(map(event, answer.opening())))
        async for found in follow(jobs):
            events = partial(b"".join, map(event, answer.chunks(found)))
            data = await asyncio.to_thread(events) if requests[0].score_prompt else events()
            await exchange.write(data or KEEP_ALIVE)
        usage = event(answer.usage_chunk()) if body.stream_options.include_usage else b""
        await exchange.write(usage + b"data: [DONE]\n\n", last=True)
