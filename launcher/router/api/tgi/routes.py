"""TGI's routes."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any

from fastapi import APIRouter, Response
from pydantic_core import to_json

from launcher.config.schema import ServerConfig
from launcher.router.api.exchange import KEEP_ALIVE, Exchange, sse_event
from launcher.router.api.protocol import HttpProtocol, Json
from launcher.router.api.tgi.answers import TgiAnswer
from launcher.router.api.tgi.bodies import GenerateBody
from launcher.router.api.tgi.errors import format_error
from launcher.router.requests.errors import invalid
from launcher.router.requests.job import Job, collect, stream_tokens
from launcher.router.requests.request import MAX_CHOICES
from launcher.router.service import InferenceService
from launcher.text.codec import LocatedToken
from shard_proto import VERSION
from shard_proto.v1.control_pb2 import Plan

_MARKDOWN_IMAGE = "![]("  # how TGI takes an image inside a prompt


def _routes(service: InferenceService) -> APIRouter:
    router = APIRouter()
    exchange = partial(Exchange, max_body_bytes=service.config.server.max_request_bytes, format_error=format_error)

    @router.post("/")
    async def generate_as_the_body_says() -> Response:
        return exchange(partial(_generate, service, stream=None))

    @router.post("/generate")
    async def generate() -> Response:
        return exchange(partial(_generate, service, stream=False))

    @router.post("/generate_stream")
    async def generate_stream() -> Response:
        return exchange(partial(_generate, service, stream=True))

    @router.post("/tokenize")
    async def tokenize() -> Response:
        return exchange(partial(_tokenize, service))

    @router.get("/info")
    async def info() -> Json:
        return _info(service.model.plan, service.config.server)

    return router


PROTOCOL = HttpProtocol(_routes, format_error)


async def _generate(service: InferenceService, exchange: Exchange, data: Any, *, stream: bool | None) -> None:
    """With `stream` None, as on the root path, the body says whether to stream, and a whole answer is a list."""
    body = GenerateBody.parse(data)
    if _MARKDOWN_IMAGE in body.inputs and service.model.takes_images:
        raise invalid("inputs", "cannot hold an image here; send it to /v1/chat/completions")
    streamed = body.stream if stream is None else stream
    request = body.request(streamed=streamed)
    exchange.set_request_id(request.id)
    async with service.generate([request], exchange.caller) as (job,):
        answer = TgiAnswer(job, body)
        if streamed:
            await _send_stream(exchange, answer, job)
            return
        all_tokens = await collect([job])
        whole = await asyncio.to_thread(answer.whole, all_tokens[job])
        await exchange.reply([whole] if stream is None else whole)


async def _send_stream(exchange: Exchange, answer: TgiAnswer, job: Job) -> None:
    await exchange.write(b"")  # the headers leave before the first token
    async for new_tokens in stream_tokens([job]):
        events = b"".join(sse_event(answer.chunk(token)) for token in new_tokens.get(job, ()))
        await exchange.write(events or KEEP_ALIVE)
    await exchange.write(b"", last=True)


async def _tokenize(service: InferenceService, exchange: Exchange, data: Any) -> None:
    body = GenerateBody.parse(data)
    tokens = await service.model.locate_tokens(body.inputs)
    if body.parameters.truncate:
        tokens = tokens[-body.parameters.truncate :]
    await exchange.reply(await asyncio.to_thread(_tokens_as_json, tokens, body.inputs))


def _tokens_as_json(tokens: Sequence[LocatedToken], text: str) -> bytes:
    """Encodes them one by one, since there may be millions and the encoder holds the GIL."""
    entries = [
        to_json({"id": token_id, "text": text[start:stop], "start": start, "stop": stop})
        for token_id, start, stop in tokens
    ]
    return b"[%s]" % b",".join(entries)


def _info(plan: Plan, limits: ServerConfig) -> Json:
    max_input_tokens = plan.max_context - 1
    if limits.max_input_tokens != "auto":
        max_input_tokens = min(max_input_tokens, limits.max_input_tokens)
    return {
        "model_id": plan.model.name,
        "model_sha": plan.model.commit or None,
        "model_dtype": f"torch.{plan.replicas[0].dtype}",
        "model_device_type": plan.device,
        "model_pipeline_tag": "text-generation",
        "max_concurrent_requests": limits.max_queue,
        "max_best_of": 1,
        "max_stop_sequences": limits.max_stop_sequences,
        "max_input_tokens": max_input_tokens,
        "max_total_tokens": plan.max_context,
        "max_batch_size": plan.max_batch_size or None,
        "max_client_batch_size": MAX_CHOICES,
        "router": "shardkeeper",
        "version": VERSION,
    }
