"""OpenAI's models, completions and chat completions."""

import time
from functools import partial
from typing import Any

from fastapi import APIRouter, Response

from launcher.router.api.exchange import KEEP_ALIVE, Exchange, event
from launcher.router.api.openai.answers import Answer, ChatAnswer, CompletionAnswer
from launcher.router.api.openai.bodies import ChatBody, CompletionBody
from launcher.router.errors import RequestError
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
    answer_type: type[Answer],
    exchange: Exchange,
    data: Any,
) -> None:
    body = body_type.parse(data)
    request = body.request()
    exchange.identify(request.id)
    async with service.generate(request) as job:
        answer = answer_type(job, service.generation.name)
        if not body.stream:
            await exchange.reply(answer.whole(await job.read_all()))
            return
        await exchange.write(b"".join(map(event, answer.opening())))
        while not (pieces := await job.read()) or not pieces[-1].finish_reason:
            await exchange.write(b"".join(map(event, answer.chunks(pieces))) if pieces else KEEP_ALIVE)
        closing = [*answer.chunks(pieces), *([answer.usage_chunk()] if body.stream_options.include_usage else [])]
        await exchange.write(b"".join(map(event, closing)) + b"data: [DONE]\n\n", last=True)
