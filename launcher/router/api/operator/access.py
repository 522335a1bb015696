"""The route that tells a client what its key may do."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from launcher.router.api.operator.guard import why_not_admin
from launcher.router.api.protocol import HttpProtocol, key_of
from launcher.router.service import InferenceService


def _routes(service: InferenceService) -> APIRouter:
    router = APIRouter()

    @router.get("/access")
    async def access(request: Request) -> Response:
        reason = why_not_admin(request.scope)
        answer = {"key": key_of(request.scope).name, "admin": not reason, "reason": reason}
        return JSONResponse(answer, headers={"cache-control": "no-store"})

    return router


PROTOCOL = HttpProtocol(_routes)
