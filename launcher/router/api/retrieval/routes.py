"""The routes that embed and rerank."""

from functools import partial

from fastapi import APIRouter, Response

from launcher.router.api.exchange import Exchanges
from launcher.router.api.openai.errors import format_error
from launcher.router.api.protocol import HttpProtocol
from launcher.router.api.retrieval import answers
from launcher.router.service import InferenceService


def _routes(service: InferenceService) -> APIRouter:
    router = APIRouter()
    exchanges = Exchanges(service, format_error)

    @router.post("/v1/embeddings")
    async def embeddings() -> Response:
        return exchanges.respond(partial(answers.embeddings, service))

    @router.post("/rerank")
    @router.post("/v1/rerank")
    @router.post("/v2/rerank")
    async def rerank() -> Response:
        return exchanges.respond(partial(answers.rerank, service))

    return router


PROTOCOL = HttpProtocol(_routes, format_error)
