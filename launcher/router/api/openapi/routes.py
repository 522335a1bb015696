"""The route that serves the description."""

import asyncio
from functools import cache

from fastapi import APIRouter, Response
from pydantic_core import to_json

from launcher.router.api.protocol import HttpProtocol, Json
from launcher.router.requests.errors import ErrorKind, RequestError
from launcher.router.service import InferenceService


def _routes(service: InferenceService) -> APIRouter:
    router = APIRouter()

    @cache
    def building() -> asyncio.Future[bytes]:
        """Once, and in a thread, since streams would otherwise stand still for it."""
        return asyncio.ensure_future(asyncio.to_thread(_build))

    @router.get("/openapi.json")
    async def description() -> Response:
        try:
            lasting = await asyncio.shield(building())  # others may be waiting for it when this client leaves
        except (RuntimeError, MemoryError) as error:  # the first is how a limit on threads shows
            building.cache_clear()
            raise RequestError(ErrorKind.UNAVAILABLE, f"the description cannot be built now: {error!r}") from None
        joined = b"%s,%s" % (lasting.removesuffix(b"}"), to_json(_configured(service)).removeprefix(b"{"))
        return Response(joined, media_type="application/json")

    return router


# It tells nothing of the models, and the tools that read it fetch it without a key.
PROTOCOL = HttpProtocol(_routes, paths_without_key=("/openapi.json",))


def _build() -> bytes:
    from launcher.router.api.openapi.document import document  # most routers never need it

    return to_json(document())


def _configured(service: InferenceService) -> Json:
    """The part of the document that a reload can change."""
    ways_in: list[Json] = [{"bearer": []}, {"apiKey": []}]
    if not service.config.has_keys:
        ways_in.append({})
    return {"servers": [{"url": service.config.server.root_path or "/"}], "security": ways_in}
