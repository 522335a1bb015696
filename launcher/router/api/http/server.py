"""Takes connections from the supervisor, and holds their number to server.max_connections. See launcher/handover.py."""

import asyncio
import logging
import select
import socket
import time
from collections import deque
from contextlib import suppress
from email.utils import formatdate
from functools import partial

import uvicorn
from uvicorn.server import ServerState

from launcher.handover import CONNECTIONS_OVER_THE_LIMIT, SLOT, Kind, Offer, receive_offer
from launcher.router.api.certificate import Certificate
from launcher.router.api.http import tcp
from launcher.router.api.http.app import HttpApp
from launcher.router.api.http.connection import IDLE_SECONDS, Connection, Shared
from launcher.router.api.http.journal import Journal, Slot
from launcher.router.api.http.recorder import Recorder
from launcher.router.api.http.takeover import Loss, Resumption, take_over
from launcher.router.requests.errors import Limit
from launcher.router.service import InferenceService
from shard_proto.progress import IDLE_TICK, Progress
from shard_proto.v1.control_pb2 import RouterResources

log = logging.getLogger(__name__)
_ACCEPT_ALONE_AFTER = 1.0  # seconds of the supervisor's silence; a probe must still get its answer then
_MAY_BE_SHED_AFTER = 1.0  # seconds without a request
_SHED_ONE_IN = 8  # more than must go, so that the clients in the listener's backlog get their turn soon
_OFFERS_AT_ONCE = 64


class HttpServer:
    def __init__(
        self,
        service: InferenceService,
        handover: socket.socket,
        resources: RouterResources,
        certificate: Certificate | None,
    ) -> None:
        self._service = service
        self._handover = handover
        self._resources = resources
        self._limit = resources.max_http_connections
        self._tls = certificate.for_http if certificate else None
        self._journal = Journal(resources.journal_file)
        self._loop = asyncio.get_running_loop()
        self._connections: set[Connection] = set()
        self._unsent_releases: deque[int] = deque()
        self._is_accepting_alone = False
        self._is_stopping = False

        app = HttpApp(service)
        config = uvicorn.Config(
            app, ws="none", log_config=None, access_log=False, proxy_headers=False, timeout_keep_alive=IDLE_SECONDS
        )
        self._shared = Shared(service, app, config, ServerState(), self._exceeded_limit, self._on_closed)
        self._set_date()
        handover.setblocking(False)
        service.metrics.connections.set_function(lambda: len(self._connections))

    async def start(self, progress: Progress) -> None:
        """Returns once each answer that the last router had begun is live again, or is lost."""
        listener = self._wait_for_offer(progress).descriptor
        assert listener is not None
        self._listener = socket.socket(fileno=listener)
        self._listener.setblocking(False)

        inherited = []
        while (offer := self._wait_for_offer(progress)).kind is Kind.INHERITED:
            inherited += self._inherit(offer)
        self._journal.free_landing()

        claims = []
        for client, slot, resumption in inherited:
            if resumption and resumption.recorder.begun:
                claims.append(asyncio.Event())
                resumption.recorder.on_claimed = claims[-1].set
            self._open(client, slot, resumption)
        if claims:
            log.info("going on with the last router's answers", extra={"count": len(claims)})
        self._loop.add_reader(self._handover, self._take_offers)
        for claim in claims:
            await claim.wait()

    async def stop(self) -> None:
        """Returns once the responses that have been written have left."""
        self._is_stopping = True
        self._loop.remove_reader(self._handover)
        while self._connections:
            for connection in list(self._connections):
                if not connection.is_answering:
                    connection.close()
            await asyncio.sleep(0.01)

    def tick(self) -> None:
        self._send_releases()
        self._set_date()
        self._shed_idle_connections()
        has_room = len(self._connections) < self._limit + CONNECTIONS_OVER_THE_LIMIT and not self._is_stopping
        self._accept_alone(has_room and self._service.health.supervisor_silence > _ACCEPT_ALONE_AFTER)

    def sweep(self) -> None:
        now = time.monotonic()
        for connection in list(self._connections):
            connection.check_timeouts(now)

    def _set_date(self) -> None:
        self._shared.uvicorn_state.default_headers = [(b"date", formatdate(usegmt=True).encode())]

    def _wait_for_offer(self, progress: Progress) -> Offer:
        poller = select.poll()
        poller.register(self._handover, select.POLLIN)
        while True:
            progress.advance()
            if poller.poll(IDLE_TICK * 1000):
                return receive_offer(self._handover)

    def _inherit(self, offer: Offer) -> list[tuple[socket.socket, int, Resumption | None]]:
        """Gives the connection, unless it cannot go on."""
        slot = Slot(self._journal, offer.slot)
        if offer.descriptor is not None:
            client = socket.socket(fileno=offer.descriptor)
            counts = tcp.counts(client)
            if counts and self._tls and not counts.read:
                return [(client, offer.slot, None)]
            if counts and not self._tls:
                found = take_over(self._journal, slot, counts, after_crash=self._resources.predecessor_crashed)
                if not isinstance(found, Loss):
                    return [(client, offer.slot, found)]
                if found.reason:
                    self._service.metrics.note_lost(1, found.reason, found.request_id)
            client.close()
        slot.clear()
        self._release(offer.slot)
        return []

    def _take_offers(self) -> None:
        for _ in range(_OFFERS_AT_ONCE):
            try:
                offer = receive_offer(self._handover)
            except BlockingIOError:
                return
            except (EOFError, ConnectionError):  # the launcher has died, and this process is about to
                self._loop.remove_reader(self._handover)
                return
            if offer.descriptor is None:
                self._service.metrics.note_refusal(Limit.CONNECTIONS, "the router has no descriptor left")
                self._release(offer.slot)
                continue
            fresh = Resumption(Recorder(self._journal, Slot(self._journal, offer.slot)))
            self._open(socket.socket(fileno=offer.descriptor), offer.slot, None if self._tls else fresh)

    def _accept_alone(self, accepting: bool) -> None:
        if accepting and not self._is_accepting_alone:
            self._loop.add_reader(self._listener, self._accept)
        elif self._is_accepting_alone and not accepting:
            self._loop.remove_reader(self._listener)
        self._is_accepting_alone = accepting

    def _accept(self) -> None:
        with suppress(OSError):
            client, _ = self._listener.accept()
            self._open(client, slot=None, resumption=None)
        if len(self._connections) >= self._limit + CONNECTIONS_OVER_THE_LIMIT:
            self._accept_alone(False)

    def _open(self, client: socket.socket, slot: int | None, resumption: Resumption | None) -> None:
        connection = Connection(self._shared, client, slot, resumption)
        self._connections.add(connection)
        client.setblocking(False)
        opening = self._loop.connect_accepted_socket(lambda: connection, client, ssl=self._tls)
        connection.opening = asyncio.ensure_future(opening)
        connection.opening.add_done_callback(partial(self._on_opened, connection))

    def _on_opened(self, connection: Connection, opening: asyncio.Future[object]) -> None:
        connection.opening = None
        if opening.cancelled() or opening.exception():  # as when a TLS handshake fails
            connection.socket.close()
            connection.forget()

    def _exceeded_limit(self) -> int:
        """The limit, if more connections than that are in use, and otherwise 0."""
        if len(self._connections) <= self._limit:
            return 0
        in_use = sum(connection.is_answering for connection in self._connections)
        return self._limit if in_use > self._limit else 0

    def _shed_idle_connections(self) -> None:
        """Past the limit, those that have waited longest for a request make way."""
        if len(self._connections) <= self._limit:
            return
        old_enough = time.monotonic() - _MAY_BE_SHED_AFTER
        idle = [each for each in self._connections if not each.is_answering and each.waiting_since < old_enough]
        idle.sort(key=lambda connection: connection.waiting_since)
        for connection in idle[: len(self._connections) - self._limit + self._limit // _SHED_ONE_IN]:
            self._service.metrics.note_refusal(
                Limit.CONNECTIONS, f"an idle one is closed, since {self._limit} are open"
            )
            connection.close()

    def _on_closed(self, connection: Connection) -> None:
        if connection in self._connections:
            self._connections.remove(connection)
            if connection.slot is not None:
                self._release(connection.slot)

    def _release(self, slot: int) -> None:
        self._unsent_releases.append(slot)
        self._send_releases()

    def _send_releases(self) -> None:
        with suppress(OSError):
            while self._unsent_releases:
                self._handover.send(SLOT.pack(self._unsent_releases[0]), socket.MSG_NOSIGNAL)
                self._unsent_releases.popleft()
