"""Holds clients' HTTP connections open, so that one router can go on with what another began. See handover.py.

The supervisor never reads or writes them. It is the one to accept them, since a connection that a router had accepted
would be lost if that router died before it could pass it on.
"""

import socket
from collections import deque
from contextlib import suppress

from launcher.handover import CONNECTIONS_OVER_THE_LIMIT, SLOT, Kind, Offer, send_offer
from launcher.supervisor.processes.reactor import Reactor


class HeldConnections:
    def __init__(self, reactor: Reactor, listener: socket.socket, limit: int) -> None:
        self._reactor = reactor
        self._listener = listener
        self._most = limit + CONNECTIONS_OVER_THE_LIMIT
        self._held: dict[int, socket.socket] = {}  # by slot, which is the number of the descriptor
        self._handover: socket.socket | None = None  # to the router, while there is one
        self._unsent: deque[Offer] = deque()
        self._is_accepting = False
        listener.setblocking(False)

    def __bool__(self) -> bool:
        return bool(self._held)

    @property
    def has_backlog(self) -> bool:
        return bool(self._unsent)

    def open_handover(self) -> socket.socket:
        """Returns the end for a new router, which the caller must close."""
        self.close_handover()
        self._handover, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._handover.setblocking(False)
        self._reactor.watch(self._handover.fileno(), self._close_released)
        self._unsent.append(Offer(Kind.LISTENER, descriptor=self._listener.fileno()))
        self._unsent.extend(Offer(Kind.INHERITED, slot, slot) for slot in self._held)
        self._unsent.append(Offer(Kind.END_OF_INHERITANCE))
        return far

    def close_handover(self) -> None:
        """Until the next router, new clients wait in the listener's backlog."""
        self._set_accepting(False)
        self._unsent.clear()
        if self._handover:
            self._reactor.unwatch(self._handover.fileno())
            self._handover.close()
            self._handover = None

    def poll(self) -> None:
        self._send_offers()
        self._set_accepting(self._has_room)

    @property
    def _has_room(self) -> bool:
        return self._handover is not None and not self._unsent and len(self._held) < self._most

    def _set_accepting(self, accepting: bool) -> None:
        if accepting and not self._is_accepting:
            self._reactor.watch(self._listener.fileno(), self._accept)
        elif self._is_accepting and not accepting:
            self._reactor.unwatch(self._listener.fileno())
        self._is_accepting = accepting

    def _accept(self) -> None:
        with suppress(OSError):  # there is no other, or it has been reset already
            while self._has_room:
                connection, _ = self._listener.accept()
                slot = connection.fileno()
                self._held[slot] = connection
                self._unsent.append(Offer(Kind.NEW, slot, slot))
                self._send_offers()

    def _send_offers(self) -> None:
        with suppress(OSError):  # the router is not reading, or is gone
            while self._handover and self._unsent:
                send_offer(self._handover, self._unsent[0])
                self._unsent.popleft()

    def _close_released(self) -> None:
        while self._handover:
            try:
                message = self._handover.recv(SLOT.size)
            except BlockingIOError:
                return
            except ConnectionError:
                message = b""
            if message:
                (slot,) = SLOT.unpack(message)
                self._held.pop(slot).close()
            else:
                self.close_handover()
