"""The HTTP mechanics that the protocols share: bounded bodies, clients that leave, and server-sent events."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING

import pydantic_core
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from launcher.router.answers.answer import Answer
from launcher.router.answers.events import Usage
from launcher.router.answers.record import Record
from launcher.router.api.protocol import ErrorFormat, Speller, key_of, named_event, sse_event
from launcher.router.api.statuses import STATUSES
from launcher.router.forwarding.names import name_finder, name_in_query
from launcher.router.requests.errors import ErrorKind, Limit, RequestError
from launcher.router.requests.memory import Charge
from launcher.router.requests.preparation import ReadRequest, Work
from launcher.router.requests.request import Caller
from launcher.router.service import Incoming, InferenceService

if TYPE_CHECKING:
    from launcher.router.forwarding.relay import Relay

_KEEP_ALIVE = b": keep-alive\n\n"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class _ClientLeft(Exception):
    pass


def _encoded(headers: dict[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode()) for name, value in headers.items()]


def error_response(error: RequestError, format_error: ErrorFormat) -> Response:
    status, body = format_error(error)
    return Response(pydantic_core.to_json(body), status, STATUSES[error.kind].headers, "application/json")


class Exchanges:
    """Makes what a route returns. The body is not read until then, so FastAPI stands in the way of nothing."""

    def __init__(self, service: InferenceService, format_error: ErrorFormat) -> None:
        self._service = service
        self._format_error = format_error

    def answer(self, read: ReadRequest, new_speller: Callable[[Answer], Speller]) -> Response:
        async def handle(exchange: _Exchange, incoming: Incoming) -> None:
            async with self._service.answer(read, incoming) as answer:
                await exchange.send_answer(answer, new_speller(answer), incoming.caller)

        return _Exchange(self._service, self._format_error, handle)

    def reply(self, work: Work[bytes]) -> Response:
        """For a route that generates nothing. The work gives the JSON of the response."""
        return self.respond(partial(self._service.prepare, work))

    def respond(self, handler: Callable[[Incoming], Awaitable[bytes]]) -> Response:
        """The handler gives the JSON of a whole response. The next router runs it again if it has not returned."""

        async def handle(exchange: _Exchange, incoming: Incoming) -> None:
            content = await handler(incoming)
            incoming.charge.add(len(content))
            if incoming.caller.request_id:
                exchange.show_id(incoming.caller.request_id)
            await exchange.send_whole(content)

        return _Exchange(self._service, self._format_error, handle)

    def forward_or(self, refuse: Callable[[], Response]) -> Response:
        """For a request that none of our routes takes. A routed worker gets it if it names that worker's model."""

        async def handle(exchange: _Exchange, incoming: Incoming) -> None:
            if incoming.model:
                # A misspelt name is likelier than a wrong path.
                self._service.gate.directory.find(incoming.model, incoming.caller.key)
            await exchange.send_response(refuse())

        return _Exchange(self._service, self._format_error, handle, needs_name=True)


class _Exchange(Response):
    """One request with a body, and its response. The handler is cancelled if the client leaves.

    A request for a routed worker goes there, and not to the handler.
    """

    def __init__(
        self,
        service: InferenceService,
        format_error: ErrorFormat,
        handler: Callable[["_Exchange", Incoming], Awaitable[None]],
        *,
        needs_name: bool = False,
    ) -> None:
        super().__init__()
        self._service = service
        self._format_error = format_error
        self._handler = handler
        self._needs_name = needs_name  # otherwise, with no model of our own, the first worker is the default
        self._relay: Relay | None = None
        self._streaming: Speller | None = None  # once it is set, the status has been sent, and an error is an event
        self._extra_headers: list[tuple[bytes, bytes]] = []

    async def __call__(self, scope: Scope, receive: Receive, _: Send) -> None:
        self._scope = scope
        self._receive = receive
        self._send: Send = scope["state"]["send"]  # without FastAPI's layers, which each token would pass through
        record: Record = scope["state"]["record"]
        try:
            with suppress(_ClientLeft), closing(Charge(self._service.memory)) as charge:
                body = await self._read_body(charge, may_refuse=not record.begun)
                caller = Caller.from_headers(Headers(scope=scope), key_of(scope))
                await self._handle_until_client_leaves(Incoming(body, caller, record, charge, scope["path"]))
        except RequestError as error:
            await self._send_error(error)

    def show_id(self, request_id: str) -> None:
        self._extra_headers = [(b"x-request-id", request_id.encode())]

    async def send_answer(self, answer: Answer, speller: Speller, caller: Caller) -> None:
        self.show_id(caller.request_id or answer.call.id)  # an id that the client sent takes precedence
        if not speller.is_stream:
            answer.spelled_size = speller.size
            async for events in answer.batches():
                content = b"".join(map(speller.spell, events))
            self._extra_headers += _encoded(speller.headers())
            await self.send_whole(content)
            return

        self._streaming = speller
        self._extra_headers += _encoded(speller.headers())
        headers = _STREAM_HEADERS + self._extra_headers
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._write(b"" if answer.call.is_resumed else speller.opening())
        async for event in answer.seen_events():
            speller.spell(event)
        async for events in answer.batches():
            if events:
                await self._write(b"".join(map(speller.spell, events)), last=isinstance(events[-1], Usage))
            else:
                await self._write(_KEEP_ALIVE)

    async def send_whole(self, content: bytes) -> None:
        response = Response(content, media_type="application/json")
        response.raw_headers += self._extra_headers
        await self.send_response(response)

    async def send_response(self, response: Response) -> None:
        await response(self._scope, self._receive, self._send)

    def _write(self, data: bytes, *, last: bool = False) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def _send_error(self, error: RequestError) -> None:
        self._service.metrics.note_error(error, self._scope["path"], key_of(self._scope))
        if self._streaming:
            await self._write(self._streaming.failure(self._format_error(error).body), last=True)
        elif self._relay and self._relay.has_answered:
            await self._cut_off(self._relay, error)
        else:
            await self.send_response(error_response(error, self._format_error))

    async def _cut_off(self, relay: "Relay", error: RequestError) -> None:
        body = self._format_error(error).body
        await self._write(relay.with_event(named_event(body) if "type" in body else sse_event(body)))
        self._scope["state"]["cut"]()
        await self._receive()  # until the connection has ended, or uvicorn would log a response without an end

    async def _read_body(self, charge: Charge, *, may_refuse: bool) -> bytes:
        headers = dict(self._scope["headers"])
        self._check_body_size(int(headers.get(b"content-length", 0)))
        timeout = self._service.config.server.client_timeout
        body = bytearray()
        while True:
            try:
                async with asyncio.timeout(timeout):
                    message = await self._receive()
            except TimeoutError:
                problem = f"the body stopped coming for {Limit.CLIENT_TIMEOUT} ({timeout:g} s)"
                raise RequestError(ErrorKind.INVALID, problem, limit=Limit.CLIENT_TIMEOUT) from None
            if message["type"] == "http.disconnect":
                raise _ClientLeft
            self._check_body_size(len(body) + len(message["body"]))  # a chunked body declares no length
            charge.add(len(message["body"]), may_refuse=may_refuse)
            body += message["body"]
            if not message["more_body"]:
                return bytes(body)

    def _check_body_size(self, size: int) -> None:
        limit = self._service.config.server.max_request_bytes
        if size > limit:
            problem = f"the body is larger than {Limit.REQUEST_BYTES} ({limit})"
            raise RequestError(ErrorKind.TOO_LARGE, problem, limit=Limit.REQUEST_BYTES)

    async def _handle(self, incoming: Incoming) -> None:
        service = self._service
        if not service.config.routed_workers or incoming.record.begun:
            await self._handler(self, incoming._replace(model=await service.name_in(incoming)))
            return
        name = await service.name_in(incoming, name_finder(Headers(scope=self._scope).get("content-type", "")))
        incoming = incoming._replace(model=name or name_in_query(self._scope["query_string"]))
        if not self._is_for_a_worker(incoming.model):
            await self._handler(self, incoming._replace(model=name))
            return
        from launcher.router.forwarding.relay import Relay  # no other server needs an HTTP client

        self._relay = Relay(service, incoming, self._scope)
        await self._relay.run()

    def _is_for_a_worker(self, name: str | None) -> bool:
        try:
            destination = self._service.gate.directory.find(name, key_of(self._scope))
        except RequestError as error:
            if name and error.kind is ErrorKind.FORBIDDEN:  # the handler would not see a name in the query
                raise
            return False
        return bool(destination.url) and (name in destination.names or not self._needs_name)

    async def _handle_until_client_leaves(self, incoming: Incoming) -> None:
        handling = asyncio.ensure_future(self._handle(incoming))
        leaving = asyncio.ensure_future(self._receive())  # this also returns once the response is complete
        try:
            await asyncio.wait([handling, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            handling.cancel()
        with suppress(asyncio.CancelledError):
            await handling
