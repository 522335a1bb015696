"""uvicorn's HTTP protocol, with the counts and the calls back that a `Connection` needs.

It overrides methods that uvicorn does not document. tests/system/promise/ shows if a new version changes them.
"""

from collections.abc import Callable
from typing import Any

import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState


class Parser(HttpToolsProtocol):
    def __init__(
        self, config: uvicorn.Config, state: ServerState, on_begin: Callable[[], None], on_response: Callable[[], None]
    ) -> None:
        self.unanswered = 0  # requests that have begun to arrive
        self.is_in_request = False
        self.is_in_head = False
        self.body_bytes = 0
        self._running: RequestResponseCycle | None = None
        # The head of a request that offers an upgrade, without that offer, until it has been parsed again.
        self._plain_head: bytes | None = None
        self._on_begin = on_begin
        self._on_response = on_response
        super().__init__(config, state, app_state={})

    def data_received(self, data: bytes) -> None:
        """No upgrade is ever made. But httptools takes the body of a request that offers one for another protocol."""
        self._unset_keepalive_if_required()
        while True:
            try:
                self.parser.feed_data(data)
            except httptools.HttpParserError:
                self.send_400_response("Invalid HTTP request received.")
            except httptools.HttpParserUpgrade as upgrade:
                if self._plain_head:
                    data = self._plain_head + data[upgrade.args[0] :]
                    self.parser = httptools.HttpRequestParser(self)
                    self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
                    continue
            return

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if self._plain_head:
            self._plain_head = None
            return
        self._on_begin()
        self.unanswered += 1
        self.is_in_request = True
        self.is_in_head = True

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers):
            version = self.parser.get_http_version().encode()
            lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
            lines += [b"%s: %s" % (name, value) for name, value in self.headers if name != b"upgrade"]
            self._plain_head = b"\r\n".join([*lines, b"", b""])
            return
        self.is_in_head = False
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self.body_bytes += len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._plain_head:
            return
        self.is_in_request = False
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self.unanswered -= 1
        self._on_response()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        """uvicorn tells only the last request that it has parsed, which after pipelining is not the one that runs."""
        super().connection_lost(exc)
        if self._running and not self._running.response_complete:
            self._running.disconnected = True
            self._running.message_event.set()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        super()._start_asgi_task(cycle, app)
