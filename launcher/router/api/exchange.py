"""The HTTP mechanics that the protocols share: bounded bodies, clients that leave, and server-sent events."""

import asyncio
import codecs
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import pydantic_core
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from launcher.router.api.protocol import ErrorFormat
from launcher.router.api.statuses import STATUSES
from launcher.router.requests.errors import ErrorKind, RequestError
from launcher.router.requests.request import Caller
from launcher.router.requests.validation import parse_json

KEEP_ALIVE = b": keep-alive\n\n"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_MAX_SILENCE_IN_BODY_SECONDS = 60

Handler = Callable[["Exchange", Any], Awaitable[None]]
"""Takes the exchange and its parsed body. It answers with `reply` or with `write`, or raises a RequestError."""


class _ClientLeft(Exception):
    pass


def sse_event(payload: Any) -> bytes:
    return b"data: " + pydantic_core.to_json(payload) + b"\n\n"


def error_response(error: RequestError, format_error: ErrorFormat) -> Response:
    status, body = format_error(error)
    return Response(pydantic_core.to_json(body), status, STATUSES[error.kind].headers, "application/json")


class Exchange(Response):
    """One request with a JSON body, and its answer. The handler is cancelled if the client leaves.

    A route returns it as its response, before the body is read, and so gets the connection without FastAPI between.
    """

    def __init__(self, handler: Handler, max_body_bytes: int, format_error: ErrorFormat) -> None:
        super().__init__()
        self._handler = handler
        self._max_body_bytes = max_body_bytes
        self._format_error = format_error
        self._is_streaming = False  # once it is, the status has been sent, and an error can only be an event
        self._extra_headers: list[tuple[bytes, bytes]] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope = scope
        self._receive = receive
        self._send = send
        self.caller = Caller.from_headers(Headers(scope=scope))
        try:
            with suppress(_ClientLeft):
                body = await self._read_json()
                await self._handle_until_client_leaves(body)
        except RequestError as error:
            await self._send_error(error)

    def set_request_id(self, request_id: str) -> None:
        """An id that the client sent takes precedence."""
        shown = self.caller.request_id or request_id
        self._extra_headers = [(b"x-request-id", shown.encode())]

    async def reply(self, body: Any) -> None:
        """Sends the whole answer. Takes a value, or its JSON as bytes."""
        content = body if isinstance(body, bytes) else pydantic_core.to_json(body)
        response = Response(content, media_type="application/json")
        response.raw_headers += self._extra_headers
        await response(self._scope, self._receive, self._send)

    async def write(self, data: bytes, *, last: bool = False) -> None:
        """Sends part of an event stream. The first call sends the headers."""
        if not self._is_streaming:
            self._is_streaming = True
            headers = _STREAM_HEADERS + self._extra_headers
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def _send_error(self, error: RequestError) -> None:
        if self._is_streaming:
            await self.write(sse_event(self._format_error(error).body), last=True)
        else:
            response = error_response(error, self._format_error)
            await response(self._scope, self._receive, self._send)

    async def _read_json(self) -> Any:
        data = await self._read_body()
        return parse_json(data.removeprefix(codecs.BOM_UTF8), "body")

    async def _read_body(self) -> bytes:
        headers = dict(self._scope["headers"])
        self._check_body_size(int(headers.get(b"content-length", 0)))
        body = bytearray()
        while True:
            try:
                async with asyncio.timeout(_MAX_SILENCE_IN_BODY_SECONDS):
                    message = await self._receive()
            except TimeoutError:
                problem = f"the body stopped coming for {_MAX_SILENCE_IN_BODY_SECONDS} s"
                raise RequestError(ErrorKind.INVALID, problem) from None
            if message["type"] == "http.disconnect":
                raise _ClientLeft
            body += message["body"]
            self._check_body_size(len(body))  # a chunked body declares no length
            if not message["more_body"]:
                return bytes(body)

    def _check_body_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            problem = f"the body is larger than server.max_request_bytes ({self._max_body_bytes})"
            raise RequestError(ErrorKind.TOO_LARGE, problem)

    async def _handle_until_client_leaves(self, body: Any) -> None:
        handling = asyncio.ensure_future(self._handler(self, body))
        leaving = asyncio.ensure_future(self._receive())  # this also returns once the response is complete
        try:
            await asyncio.wait([handling, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            handling.cancel()
        with suppress(asyncio.CancelledError):
            await handling
