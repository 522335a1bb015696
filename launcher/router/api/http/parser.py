"""uvicorn's HTTP protocol, with the counts and the calls back that a `Connection` needs.

It overrides methods that uvicorn does not document. tests/system/promise/ shows if a new version changes them.
"""

from collections.abc import Callable
from typing import Any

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
        self._on_begin = on_begin
        self._on_response = on_response
        super().__init__(config, state, app_state={})

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._on_begin()
        self.unanswered += 1
        self.is_in_request = True
        self.is_in_head = True

    def on_headers_complete(self) -> None:
        self.is_in_head = False
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self.body_bytes += len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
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
