"""The routes of Text Generation Inference."""

import asyncio
from functools import partial
from typing import Any

from fastapi import APIRouter, Response
from pydantic_core import to_json

from launcher.router.api.exchange import KEEP_ALIVE, Exchange, event
from launcher.router.api.tgi.answers import Answer
from launcher.router.api.tgi.bodies import GenerateBody
from launcher.router.requests.errors import RequestError, invalid
from launcher.router.requests.job import collect, follow
from launcher.router.requests.request import MAX_CHOICES
from launcher.router.service import Service
from shard_proto import VERSION

PATHS = ("/", "/generate", "/generate_stream", "/tokenize", "/info")
_FIELDS = {"prompt": "inputs", "max_tokens": "max_new_tokens"}


def describe_error(error: RequestError) -> tuple[int, Any]:
    message = str(error)
    if error.field in _FIELDS:
        message = _FIELDS[error.field] + message.removeprefix(error.field)
    return error.kind.value.tgi_http, {"error": message, "error_type": error.kind.value.tgi_type}


def routes(service: Service) -> APIRouter:
    router = APIRouter()
    exchange = partial(Exchange, limit=service.config.server.max_request_bytes, errors=describe_error)

    @router.post("/")
    async def either() -> Response:
        return exchange(partial(_generate, service, None))

    @router.post("/generate")
    async def generate() -> Response:
        return exchange(partial(_generate, service, False))

    @router.post("/generate_stream")
    async def generate_stream() -> Response:
        return exchange(partial(_generate, service, True))

    @router.post("/tokenize")
    async def tokenize() -> Response:
        return exchange(partial(_tokenize, service))

    @router.get("/info")
    async def info() -> dict[str, Any]:
        plan, limits = service.generation.plan, service.config.server
        longest = plan.max_context - 1
        return {
            "model_id": plan.model.name,
            "model_sha": plan.model.commit or None,
            "model_dtype": f"torch.{plan.replicas[0].dtype}",
            "model_device_type": plan.device,
            "model_pipeline_tag": "text-generation",
            "max_concurrent_requests": limits.max_queue,
            "max_best_of": 1,
            "max_stop_sequences": limits.max_stop_sequences,
            "max_input_tokens": longest if limits.max_input_tokens == "auto" else min(longest, limits.max_input_tokens),
            "max_total_tokens": plan.max_context,
            "max_batch_size": plan.max_batch_size or None,
            "max_client_batch_size": MAX_CHOICES,
            "router": "shardkeeper",
            "version": VERSION,
        }

    return router


async def _generate(service: Service, streamed: bool | None, exchange: Exchange, data: Any) -> None:
    """With `streamed` None, the body says which."""
    body = GenerateBody.parse(data)
    if "![](" in body.inputs and service.generation.plan.model.HasField("vision"):
        raise invalid("inputs", "cannot hold an image here; send it to /v1/chat/completions")
    as_stream = body.stream if streamed is None else streamed
    request = body.request(streamed=as_stream)
    exchange.identify(request.id)
    async with service.generate([request], exchange.caller) as (job,):
        answer = Answer(job, body)
        if not as_stream:
            whole = await asyncio.to_thread(answer.whole, (await collect([job]))[job])
            await exchange.reply([whole] if streamed is None else whole)
            return
        await exchange.write(b"")
        async for found in follow([job]):
            await exchange.write(b"".join(event(answer.chunk(piece)) for piece in found[job]) if found else KEEP_ALIVE)
        await exchange.write(b"", last=True)


async def _tokenize(service: Service, exchange: Exchange, data: Any) -> None:
    body = GenerateBody.parse(data)
    located = (await service.generation.locate(body.inputs))[-(body.parameters.truncate or 0) :]
    tokens = (
        {"id": token, "text": body.inputs[start:stop], "start": start, "stop": stop} for token, start, stop in located
    )
    # One by one and on a thread, since there may be millions and the encoder holds the GIL.
    await exchange.reply(await asyncio.to_thread(lambda: b"[%s]" % b",".join([to_json(each) for each in tokens])))
