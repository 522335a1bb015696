"""The routes of the Responses API."""

from fastapi import APIRouter, Response

from launcher.router.api.exchange import Exchanges
from launcher.router.api.openai.errors import format_error
from launcher.router.api.protocol import HttpProtocol
from launcher.router.api.responses import bodies
from launcher.router.api.responses.answers import ResponseSpeller
from launcher.router.requests.errors import ErrorKind, RequestError
from launcher.router.service import InferenceService


def _routes(service: InferenceService) -> APIRouter:
    router = APIRouter(prefix="/v1")
    exchanges = Exchanges(service, format_error)

    @router.post("/responses")
    async def responses() -> Response:
        return exchanges.answer(bodies.read_response, ResponseSpeller)

    @router.post("/responses/input_tokens")
    async def input_tokens() -> Response:
        return exchanges.reply(bodies.count_tokens)

    @router.api_route("/responses/{_:path}", methods=["GET", "POST", "DELETE"])
    async def stored_response() -> Response:
        raise RequestError(ErrorKind.NOT_FOUND, "this server stores no responses")

    return router


PROTOCOL = HttpProtocol(_routes, format_error)
