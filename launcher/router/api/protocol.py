"""What the HTTP server needs to know of a protocol."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastapi import APIRouter

from launcher.router.requests.errors import RequestError
from launcher.router.service import InferenceService

Json = dict[str, Any]


class HttpError(NamedTuple):
    status: int
    body: Json  # sent as the last event if a stream has begun


ErrorFormat = Callable[[RequestError], HttpError]


@dataclass(frozen=True)
class HttpProtocol:
    routes: Callable[[InferenceService], APIRouter]
    format_error: ErrorFormat | None = None  # with None, that of `registry.DEFAULT_ERROR_FORMAT`
    paths_without_key: tuple[str, ...] = ()
