"""The connection to one start of one replica, over ZeroMQ."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Protocol

import zmq
from zmq.utils import z85
from zmq.utils.monitor import parse_monitor_message

from shard_proto.v1.control_pb2 import Route
from shard_proto.v1.engine_pb2 import Command, StepOutput

log = logging.getLogger(__name__)

# If a link broke because the shard crashed, its supervisor is about to say whether a request may have done that.
_WAIT_FOR_SUPERVISOR_SECONDS = 2.0
_RETRY_SECONDS = 0.5
_REMOTE_TIMEOUTS_UNTIL_UNREACHABLE = 3
_READ_FOR_SECONDS = 0.005  # then others get a turn on the event loop, however much is left
_HEARTBEATS_PER_TIMEOUT = 4
_WATCHED_EVENTS = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED


class LinkCallbacks(NamedTuple):
    """All are called on the event loop, and none after the link is closed."""

    on_output: Callable[[StepOutput], None]
    on_up: Callable[[], None]
    on_down: Callable[[], None]  # whatever was sent may be lost, and the shard forgets it once the link is up again
    on_unreachable: Callable[[], None]  # it has been down for so long that the replica should be placed elsewhere


class Link(Protocol):
    """What the dispatcher needs of a connection. No method blocks."""

    @property
    def is_connected(self) -> bool:
        """Turns false at once when the connection breaks, which is some time before `on_down`."""

    def open(self) -> None: ...

    def send(self, command: Command) -> None: ...

    def close(self) -> None: ...


LinkFactory = Callable[[Route, LinkCallbacks, float], Link]
"""Takes what `ZmqLink` does, without the secret."""


class _SocketReader:
    """Hands a socket's messages to a callback, on the event loop."""

    def __init__(self, socket: "zmq.Socket[bytes]", on_message: Callable[[list[bytes]], None]) -> None:
        self.socket = socket
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._descriptor = int(socket.get(zmq.FD))
        self._loop.add_reader(self._descriptor, self._drain)
        self.drain_soon()

    def drain_soon(self) -> None:
        """Must follow every other use of the socket: its descriptor signals edges, and any call can swallow one."""
        self._loop.call_soon(self._drain)

    def close(self) -> None:
        if not self.socket.closed:
            self._loop.remove_reader(self._descriptor)
            self.socket.close(linger=0)

    def _drain(self) -> None:
        deadline = time.monotonic() + _READ_FOR_SECONDS
        while not self.socket.closed and int(self.socket.get(zmq.EVENTS)) & zmq.POLLIN:
            if time.monotonic() > deadline:
                self.drain_soon()
                return
            self._on_message(self.socket.recv_multipart())


class ZmqLink:
    """It is up only after a handshake. To another machine it is encrypted, and each end is known by its key."""

    def __init__(self, route: Route, callbacks: LinkCallbacks, timeout: float, secret: bytes) -> None:
        """`timeout` is how long the other end may take to answer, in seconds. `secret` is the router's key."""
        self.is_connected = False
        self._route = route
        self._callbacks = callbacks
        self._timeout = timeout
        self._unreachable_after = timeout * (_REMOTE_TIMEOUTS_UNTIL_UNREACHABLE if route.key else 1)
        self._secret = secret
        self._loop = asyncio.get_running_loop()
        # None from a call of `on_up` until the next call of `on_down`.
        self._down_since: float | None = self._loop.time()

    def open(self) -> None:
        socket = _new_socket()
        if self._route.key:
            self._secure(socket)
        monitor = socket.get_monitor_socket(_WATCHED_EVENTS, f"inproc://{time.monotonic_ns()}")
        self._events = _SocketReader(monitor, self._on_event)
        self._reconnect_timer = self._loop.call_later(self._timeout, self._reconnect)
        socket.connect(self._route.endpoint)
        self._outputs = _SocketReader(socket, self._on_output)

    def send(self, command: Command) -> None:
        with suppress(zmq.Again):  # the link has just broken, and the dispatcher is about to hear so
            self._outputs.socket.send(command.SerializeToString(), zmq.DONTWAIT)
        self._outputs.drain_soon()

    def close(self) -> None:
        self.is_connected = False
        self._reconnect_timer.cancel()
        self._outputs.socket.disable_monitor()
        self._events.close()
        self._outputs.close()

    def _secure(self, socket: "zmq.Socket[bytes]") -> None:
        secret_key = z85.encode(self._secret)
        socket.set(zmq.CURVE_SECRETKEY, secret_key)
        socket.set(zmq.CURVE_PUBLICKEY, zmq.curve_public(secret_key))
        socket.set(zmq.CURVE_SERVERKEY, self._route.key)
        timeout_ms = self._timeout * 1000
        socket.set(zmq.HEARTBEAT_IVL, int(timeout_ms / _HEARTBEATS_PER_TIMEOUT))
        socket.set(zmq.HEARTBEAT_TIMEOUT, int(timeout_ms))
        socket.set(zmq.IPV6, "[" in self._route.endpoint)

    def _on_output(self, frames: list[bytes]) -> None:
        self._callbacks.on_output(StepOutput.FromString(frames[0]))

    def _on_event(self, frames: list[bytes]) -> None:
        self._reconnect_timer.cancel()
        self.is_connected = parse_monitor_message(frames)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED
        if self.is_connected:
            self._down_since = None
            self._callbacks.on_up()
            return
        was_up = self._down_since is None
        delay = _WAIT_FOR_SUPERVISOR_SECONDS if was_up else _RETRY_SECONDS
        self._reconnect_timer = self._loop.call_later(delay, self._reconnect)

    def _reconnect(self) -> None:
        self.close()
        if self._down_since is None:
            log.warning("the link to a replica broke", extra={"replica": self._route.replica.index})
            self._down_since = self._loop.time()
            self._callbacks.on_down()
        elif self._loop.time() - self._down_since > self._unreachable_after:
            self._callbacks.on_unreachable()
        self.open()


def _new_socket() -> "zmq.Socket[bytes]":
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
    # At a high-water mark ZeroMQ would block or drop. server.max_queue is the bound.
    socket.set_hwm(0)
    socket.set(zmq.RECONNECT_IVL, -1)  # if ZeroMQ reconnected by itself, that would hide a loss of messages
    # The id is greater than that of any earlier connection, whose last messages the shard may yet have to read.
    socket.set(zmq.ROUTING_ID, b"%020d" % time.monotonic_ns())
    return socket
