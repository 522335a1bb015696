"""One HTTP connection. uvicorn speaks the protocol; this stands around it, to journal it and keep the limits."""

import asyncio
import os
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any, NamedTuple, cast

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.server import ServerState

from launcher.router.answers.record import Record
from launcher.router.api.exchange import error_response
from launcher.router.api.http import tcp
from launcher.router.api.http.journal import LANDING_BYTES
from launcher.router.api.http.parser import Parser
from launcher.router.api.http.takeover import Resumption
from launcher.router.api.http.wire import Wire
from launcher.router.api.registry import DEFAULT_ERROR_FORMAT
from launcher.router.requests.errors import ErrorKind, Limit, RequestError
from launcher.router.requests.memory import Charge
from launcher.router.service import InferenceService

# Longer than the idle timeout of common load balancers, which would otherwise race the close.
IDLE_SECONDS = 75
_MAX_HEADER_BYTES = 1 << 20  # all of a request that is not its body
_USUAL_HEADER_BYTES = 1 << 12  # these are a part of what any connection costs
_MAX_HEADER_FIELDS = 10_000
_MAX_PIPELINED = 256
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # for SO_LINGER
_UNJOURNALED_LANDING = memoryview(bytearray(LANDING_BYTES))


class Shared(NamedTuple):
    """What all the connections of a server have in common."""

    service: InferenceService
    app: ASGIApp
    uvicorn_config: uvicorn.Config
    uvicorn_state: ServerState
    exceeded_connection_limit: Callable[[], int]
    on_closed: Callable[["Connection"], None]


class Connection(asyncio.BufferedProtocol):
    def __init__(self, shared: Shared, client: socket.socket, slot: int | None, resumption: Resumption | None) -> None:
        """Without a resumption, nothing is journaled."""
        self.socket = client
        self.slot = slot
        self.opening: asyncio.Task[Any] | None = None  # until it has a transport, which with TLS may take long
        self.waiting_since = time.monotonic()  # for a request, while it is not answering one
        self._shared = shared
        self._resumption = resumption
        self._recorder = resumption.recorder if resumption else None
        self._parser = Parser(
            shared.uvicorn_config, shared.uvicorn_state, self._on_request_begin, self._on_response_complete
        )
        self._parser.app = self._run_request
        self._transport: asyncio.Transport | None = None
        self._has_answered = False
        self._is_write_paused = False
        self._is_refused = False  # then whatever else comes is discarded
        self._needs_fresh_start = False
        self._header_bytes = 0
        self._header_charge = Charge(shared.service.memory)
        self._unsent_charge = Charge(shared.service.memory)  # for a response that its handler has finished with
        self._acknowledged = 0
        self._acknowledged_at = self.waiting_since

    @property
    def is_answering(self) -> bool:
        parser = self._parser
        has_whole_head = parser.unanswered > parser.is_in_head
        return (has_whole_head and not self._is_refused) or self._is_write_paused

    def close(self) -> None:
        """What has been written is still sent."""
        if self._transport:
            self._transport.close()
        elif self.opening:
            self.opening.cancel()

    def drop(self, limit: Limit, reason: str) -> None:
        self._shared.service.metrics.note_refusal(limit, reason)
        self._abort()

    def check_timeouts(self, now: float) -> None:
        timeout = self._shared.service.config.server.client_timeout
        if self.is_answering:
            if self._seconds_without_reading(now) > timeout:
                self.drop(Limit.CLIENT_TIMEOUT, f"the client read nothing for {timeout:g} s")
        elif self._has_answered and not self._parser.is_in_request:
            if now - self.waiting_since > IDLE_SECONDS:
                self.close()
        elif now - self.waiting_since > timeout:
            if not self._is_refused:
                self._shared.service.metrics.note_refusal(Limit.CLIENT_TIMEOUT, f"no request came in {timeout:g} s")
            self.close()

    # The event loop calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._wire = Wire(self._transport, self._recorder, self._on_diverged)
        self._parser.connection_made(cast(asyncio.Transport, self._wire))
        if self._resumption:
            self._transport.set_write_buffer_limits(high=0)  # a write then waits until the last is in the kernel
            self._resume(self._resumption)
            self._resumption = None

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._recorder.landing() if self._recorder else _UNJOURNALED_LANDING

    def buffer_updated(self, nbytes: int) -> None:
        self._start_afresh_if_possible()
        self._feed(self._recorder.add_received(nbytes) if self._recorder else bytes(_UNJOURNALED_LANDING[:nbytes]))
        self._start_afresh_if_possible()

    def pause_writing(self) -> None:
        self._is_write_paused = True
        self._unsent_charge.add(self._wire.last_write_size, may_refuse=False)
        self._parser.pause_writing()

    def resume_writing(self) -> None:
        self._is_write_paused = False
        self.waiting_since = time.monotonic()
        self._acknowledged_at = self.waiting_since
        self._unsent_charge.close()
        self._parser.resume_writing()
        self._start_afresh_if_possible()

    def connection_lost(self, error: Exception | None) -> None:
        self._parser.connection_lost(error)
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # closing would not end it, since the supervisor holds it too
        self.forget()

    def forget(self) -> None:
        """Once it is closed, or could not be opened."""
        self._needs_fresh_start = False
        self._header_charge.close()
        self._unsent_charge.close()
        if self._recorder:
            self._recorder.close()
        self._shared.on_closed(self)

    # Requests come in.

    def _resume(self, resumption: Resumption) -> None:
        self._has_answered = resumption.recorder.written > 0
        self._wire.already_written = resumption.already_written
        if resumption.request:
            self._feed(resumption.request)
        elif resumption.unsent or resumption.closes:
            self._needs_fresh_start = not resumption.closes
            self._wire.write(resumption.unsent)
            self._start_afresh_if_possible()
            if resumption.closes:
                self.close()

    def _feed(self, data: bytes) -> None:
        if self._is_refused or self._wire.is_closing():
            return
        parser = self._parser
        room = _MAX_HEADER_BYTES - self._header_bytes
        if parser.is_in_head and 0 < room < len(data):  # a head that ends past the limit must not become a request
            self._feed(data[:room])
            self._feed(data[room:])
            return
        parser.body_bytes = 0
        parser.data_received(data)
        header_bytes = len(data) - parser.body_bytes
        self._header_bytes += header_bytes
        try:
            if self._header_bytes > _USUAL_HEADER_BYTES:
                self._header_charge.add(header_bytes, may_refuse=parser.is_in_head)
        except RequestError as error:
            self._refuse(HTTPStatus.TOO_MANY_REQUESTS, error)
            return
        is_endless = self._header_bytes >= _MAX_HEADER_BYTES + (0 if parser.is_in_head else LANDING_BYTES)
        if is_endless or len(parser.headers or ()) > _MAX_HEADER_FIELDS:
            problem = f"the headers have more than {_MAX_HEADER_BYTES} bytes or {_MAX_HEADER_FIELDS} fields"
            too_large = RequestError(ErrorKind.TOO_LARGE, problem, limit=Limit.HEADERS)
            self._refuse(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, too_large)
        elif parser.unanswered > _MAX_PIPELINED:
            self.drop(Limit.PIPELINING, f"the client sent more than {_MAX_PIPELINED} requests ahead of their answers")

    def _refuse(self, status: HTTPStatus, error: RequestError) -> None:
        """The connection stays open for reading, since a close with unread bytes could cost the client the response."""
        assert self._transport and error.limit
        if self.is_answering:
            self.drop(error.limit, str(error))
            return
        self._shared.service.metrics.note_refusal(error.limit, str(error))
        self._is_refused = True
        self._parser.headers = []
        self._parser.scope = cast(Any, None)
        self._header_charge.close()
        if self._recorder:
            self._recorder.start_afresh()
            self._recorder.give_up(has_request=False)
        body = bytes(error_response(error, DEFAULT_ERROR_FORMAT).body)
        head = f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: application/json\r\nconnection: close\r\n"
        self._wire.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
        if self._transport.can_write_eof():
            self._transport.write_eof()

    def _on_request_begin(self) -> None:
        if self._parser.unanswered or self._needs_fresh_start:
            if self._recorder:
                self._recorder.give_up(has_request=True)  # the journal cannot tell where one request ends
        elif self._has_answered:
            self.waiting_since = time.monotonic()

    async def _run_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        wire = self._wire

        async def send_in_one_piece(message: Message) -> None:
            """A head leaves with the first part of its body. The last part leaves in `_on_response_complete`."""
            if message.get("more_body"):
                await send(message)
                if wire.held is not None:
                    wire.flush()
            else:
                wire.hold()
                await send(message)

        state = scope["state"]
        state["record"] = self._recorder or Record()
        state["mark_unrepeatable"] = self._mark_unrepeatable
        state["cut"] = self._cut
        state["identify"] = self._identify_request
        state["exceeded_connection_limit"] = self._shared.exceeded_connection_limit()
        self._acknowledged_at = time.monotonic()
        await self._shared.app(scope, receive, send_in_one_piece)

    def _identify_request(self) -> bytes:
        """Differs for each request, and is the same in a router that replays it. Ask before the response begins."""
        if not self._recorder:
            return os.urandom(16)
        return b"%d %d" % (os.fstat(self.socket.fileno()).st_ino, self._recorder.written)

    # Responses go out.

    def _mark_unrepeatable(self) -> None:
        """Precedes a response in several parts that the next router could not replay."""
        if self._recorder:
            self._recorder.add_unrepeatable()

    def _cut(self) -> None:
        """Ends the connection after what has been written, so the client sees that the response lacks its end."""
        if self._recorder:
            self._recorder.give_up(has_request=False)
        self.close()

    def _on_response_complete(self) -> None:
        parser = self._parser
        if self._recorder and parser.is_in_request:  # it was refused before all of it had come
            self._recorder.give_up(has_request=False)
        self._wire.flush_last(closes=False)
        if self._recorder:
            self._recorder.forget_request()
        self._has_answered = True
        self.waiting_since = time.monotonic()
        self._header_bytes = 0
        self._header_charge.close()
        self._needs_fresh_start = True
        self._start_afresh_if_possible()

    def _start_afresh_if_possible(self) -> None:
        if not self._needs_fresh_start or self._parser.unanswered or self._parser.is_in_request:
            return
        assert self._transport
        if self._recorder and (self._transport.is_closing() or self._transport.get_write_buffer_size()):
            return
        self._needs_fresh_start = False
        if self._recorder:
            self._recorder.start_afresh()

    def _seconds_without_reading(self, now: float) -> float:
        counts = tcp.counts(self.socket)
        acknowledged = counts.acknowledged if counts else self._acknowledged
        has_unread = self._is_write_paused or (counts is not None and counts.written > acknowledged)
        if acknowledged != self._acknowledged or not has_unread:
            self._acknowledged = acknowledged
            self._acknowledged_at = now
        return now - self._acknowledged_at

    def _on_diverged(self) -> None:
        begun = self._recorder.begun if self._recorder else None
        reason = "the answer that the last router had begun could not be replayed"
        self._shared.service.metrics.note_lost(1, reason, begun.call.id if begun else None)
        self._abort()

    def _abort(self) -> None:
        with suppress(OSError):
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        if self._transport:
            self._transport.abort()
        else:
            self.close()
