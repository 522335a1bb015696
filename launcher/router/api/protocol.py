"""What the HTTP server needs to know of a protocol."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastapi import APIRouter
from pydantic_core import to_json
from starlette.types import Scope

from launcher.router.answers.events import Event
from launcher.router.requests.errors import RequestError
from launcher.router.requests.key import Key
from launcher.router.service import InferenceService

Json = dict[str, Any]


class Speller(ABC):
    """Spells out one answer. What it gives must follow from the call and the events alone, since it may be replayed.

    Its work for an event must not grow with the answer.
    """

    is_stream: bool

    def headers(self) -> dict[str, str]:
        """Asked for before a stream, and after a whole answer. Only then may they depend on a clock."""
        return {}

    def opening(self) -> bytes:
        return b""

    def failure(self, error_body: Json) -> bytes:
        """The end of a stream that fails."""
        return sse_event(error_body)

    @abstractmethod
    def size(self) -> int:
        """About how many bytes it holds of a whole answer."""

    @abstractmethod
    def spell(self, event: Event) -> bytes:
        """Gives the event's part of a stream. A whole answer has no parts, and is given for `Usage`."""


def sse_event(payload: Any) -> bytes:
    return b"data: " + to_json(payload) + b"\n\n"


def named_event(payload: Json) -> bytes:
    return b"event: %s\n%s" % (payload["type"].encode(), sse_event(payload))


def key_of(scope: Scope) -> Key:
    """The key with which a request came. Its `name` is None where the server has none."""
    key: Key = scope["state"]["key"]
    return key


class HttpError(NamedTuple):
    status: int
    body: Json  # sent as the last event if a stream has begun


ErrorFormat = Callable[[RequestError], HttpError]


@dataclass(frozen=True)
class HttpProtocol:
    routes: Callable[[InferenceService], APIRouter]
    format_error: ErrorFormat | None = None  # with None, that of `registry.DEFAULT_ERROR_FORMAT`
    paths_without_key: tuple[str, ...] = ()
    needs_admin: bool = False  # for all of its routes
    # Whether a request for one of its routes may enter although its key is unknown, or lacks the right.
    is_excepted: Callable[[InferenceService, Scope], bool] | None = None
