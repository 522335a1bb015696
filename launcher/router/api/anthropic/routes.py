"""Anthropic's routes."""

from fastapi import APIRouter, Response

from launcher.router.api.anthropic import bodies
from launcher.router.api.anthropic.answers import MessageSpeller
from launcher.router.api.anthropic.errors import format_error
from launcher.router.api.exchange import Exchanges
from launcher.router.api.protocol import HttpProtocol
from launcher.router.service import InferenceService


def _routes(service: InferenceService) -> APIRouter:
    router = APIRouter(prefix="/v1")
    exchanges = Exchanges(service, format_error)

    @router.post("/messages")
    async def messages() -> Response:
        return exchanges.answer(bodies.read_messages, MessageSpeller)

    @router.post("/messages/count_tokens")
    async def count_tokens() -> Response:
        return exchanges.reply(bodies.count_tokens)

    return router


PROTOCOL = HttpProtocol(_routes, format_error)
