"""The routes that serve the page, its files and its live view of the server."""

from fastapi import APIRouter, Request, Response
from pydantic_core import to_json

from launcher.router.api.page.files import file_response, page_response
from launcher.router.api.page.live import live_status
from launcher.router.api.protocol import HttpProtocol
from launcher.router.service import InferenceService


def _routes(service: InferenceService) -> APIRouter:
    router = APIRouter()

    @router.api_route("/ui", methods=["GET", "HEAD"])
    async def page(request: Request) -> Response:
        return page_response(request, ends_in_slash=False)

    @router.api_route("/ui/{name:path}", methods=["GET", "HEAD"])
    async def page_file(name: str, request: Request) -> Response:
        return file_response(request, name) if name else page_response(request, ends_in_slash=True)

    @router.get("/status/live")
    async def live(cursor: str = "") -> Response:
        body = to_json(await live_status(service, cursor))
        return Response(body, media_type="application/json", headers={"cache-control": "no-store"})

    return router


PROTOCOL = HttpProtocol(_routes)
