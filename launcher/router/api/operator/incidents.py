"""The route for the history of incidents."""

import mmap
import re

from fastapi import APIRouter, Request, Response

from launcher.router.api.protocol import HttpProtocol
from launcher.router.requests.errors import invalid
from launcher.router.service import InferenceService


def _routes(service: InferenceService) -> APIRouter:
    router = APIRouter()

    @router.get("/incidents")
    async def incidents(request: Request) -> Response:
        limit = _limit(request.query_params.get("limit"))
        # It is a copy in the launcher's memory. A router that waited for a hung mount could not even be killed.
        path = service.view.history_file
        return Response(_newest(path, limit) if path else b"[]", media_type="application/json")

    return router


def _newest(path: str, limit: int | None) -> bytes:
    """The file is a JSON array with a newline before each item, and nowhere else."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as array:
        if limit is None:
            return array[:]
        start = len(array) - 1
        for _ in range(limit):
            start = array.rfind(b"\n", 0, start)
            if start < 0:
                return array[:]
        return b"[" + array[start:]


def _limit(written: str | None) -> int | None:
    if written is None:
        return None
    if not re.fullmatch(r"[0-9]{1,18}", written):
        raise invalid("limit", "should be a whole number, such as 100")
    return int(written)


PROTOCOL = HttpProtocol(_routes)
