"""vLLM's routes, but for /tokenize, which is among TGI's."""

from fastapi import APIRouter, Response

from launcher.router.api.exchange import Exchanges
from launcher.router.api.openai.errors import format_error
from launcher.router.api.protocol import HttpProtocol, Json
from launcher.router.api.vllm import bodies
from launcher.router.service import InferenceService
from shard_proto import VERSION


def _routes(service: InferenceService) -> APIRouter:
    router = APIRouter()
    exchanges = Exchanges(service, format_error)

    @router.post("/detokenize")
    async def detokenize() -> Response:
        return exchanges.reply(bodies.detokenize)

    @router.get("/version")
    async def version() -> Json:
        return {"version": VERSION}

    return router


PROTOCOL = HttpProtocol(_routes, format_error)
