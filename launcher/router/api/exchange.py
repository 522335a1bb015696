"""The HTTP mechanics that the protocols share: bounded bodies, clients that leave, and event streams."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import pydantic_core
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from launcher.router.requests.errors import Kind, RequestError
from launcher.router.requests.request import Caller, parse_json

ErrorFormat = Callable[[RequestError], tuple[int, Any]]
"""A protocol's status and body for an error."""

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_SILENCE_IN_BODY = 60
KEEP_ALIVE = b": keep-alive\n\n"


class _ClientLeft(Exception):
    pass


def event(payload: Any) -> bytes:
    return b"data: " + pydantic_core.to_json(payload) + b"\n\n"


def error_response(error: RequestError, describe: ErrorFormat) -> Response:
    status, body = describe(error)
    # Without x-should-retry, OpenAI's clients would resend a request that crashes shards.
    headers = {"retry-after": "1"} if error.kind in (Kind.OVERLOADED, Kind.UNAVAILABLE) else {"x-should-retry": "false"}
    if error.kind is Kind.UNAUTHORIZED:
        headers["www-authenticate"] = "Bearer"
    if error.kind is Kind.TOO_LARGE:
        headers["connection"] = "close"
    return Response(pydantic_core.to_json(body), status, headers, "application/json")


class Exchange(Response):
    """One request with a JSON body. The handler is cancelled if the client leaves."""

    def __init__(self, handler: Callable[["Exchange", Any], Awaitable[None]], limit: int, errors: ErrorFormat) -> None:
        super().__init__()
        self._handler, self._limit, self._errors = handler, limit, errors
        self._streaming = False
        self._extra_headers: list[tuple[bytes, bytes]] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self.caller = Caller.from_headers(Headers(scope=scope))
        try:
            with suppress(_ClientLeft):
                await self._until_client_leaves(await self._read_json())
        except RequestError as error:
            if self._streaming:
                await self.write(event(self._errors(error)[1]), last=True)
            else:
                await error_response(error, self._errors)(scope, receive, send)

    def identify(self, request_id: str) -> None:
        self._extra_headers = [(b"x-request-id", (self.caller.request_id or request_id).encode())]

    async def reply(self, body: Any) -> None:
        """Takes a value, or its JSON as bytes."""
        response = Response(
            body if isinstance(body, bytes) else pydantic_core.to_json(body), media_type="application/json"
        )
        response.raw_headers += self._extra_headers
        await response(self._scope, self._receive, self._send)

    async def write(self, data: bytes, *, last: bool = False) -> None:
        """Sends part of an event stream."""
        if not self._streaming:
            self._streaming = True
            headers = _STREAM_HEADERS + self._extra_headers
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def _read_json(self) -> Any:
        declared = int(dict(self._scope["headers"]).get(b"content-length", 0))
        body, more = bytearray(), True
        while more and max(declared, len(body)) <= self._limit:
            try:
                async with asyncio.timeout(_SILENCE_IN_BODY):
                    message = await self._receive()
            except TimeoutError:
                raise RequestError(Kind.INVALID, f"the body stopped coming for {_SILENCE_IN_BODY} s") from None
            if message["type"] == "http.disconnect":
                raise _ClientLeft
            body += message["body"]
            more = message["more_body"]
        if max(declared, len(body)) > self._limit:
            raise RequestError(Kind.TOO_LARGE, f"the body is larger than server.max_request_bytes ({self._limit})")
        return parse_json(bytes(body).removeprefix(b"\xef\xbb\xbf"), "body")

    async def _until_client_leaves(self, body: Any) -> None:
        handling = asyncio.ensure_future(self._handler(self, body))
        leaving = asyncio.ensure_future(self._receive())  # this also returns once the response is complete
        try:
            await asyncio.wait([handling, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            handling.cancel()
        with suppress(asyncio.CancelledError):
            await handling
