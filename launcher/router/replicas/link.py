"""The connection to one start of one replica."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import zmq
from zmq.utils import z85
from zmq.utils.monitor import parse_monitor_message

from shard_proto.v1.control_pb2 import Route
from shard_proto.v1.engine_pb2 import Command, StepOutput

log = logging.getLogger(__name__)
_VERDICT_PATIENCE = 2.0  # if the shard has crashed, its supervisor is about to say whether a request did that
_RETRY_AFTER = 0.5
_TIMEOUTS_UNTIL_UNREACHABLE = 3
_BROKEN = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED


class Listener(NamedTuple):
    on_output: Callable[[StepOutput], None]
    on_up: Callable[[], None]
    on_down: Callable[[], None]  # whatever was sent may be lost, and the shard forgets it once the link is up again
    on_unreachable: Callable[[], None]


class Credentials(NamedTuple):
    secret: bytes
    timeout: float


class _Reader:
    """Hands a socket's messages to a callback, on the event loop."""

    def __init__(self, socket: "zmq.Socket[bytes]", on_message: Callable[[list[bytes]], None]) -> None:
        self.socket, self._on_message, self._loop = socket, on_message, asyncio.get_running_loop()
        self._descriptor = int(socket.get(zmq.FD))
        self._loop.add_reader(self._descriptor, self._drain)
        self.look_soon()

    def look_soon(self) -> None:
        self._loop.call_soon(self._drain)  # the descriptor signals edges, and any other call can swallow one

    def close(self) -> None:
        if not self.socket.closed:
            self._loop.remove_reader(self._descriptor)
            self.socket.close(linger=0)

    def _drain(self) -> None:
        while not self.socket.closed and int(self.socket.get(zmq.EVENTS)) & zmq.POLLIN:
            self._on_message(self.socket.recv_multipart())


class Link:
    """On this machine, where a connection breaks only when one end dies."""

    def __init__(self, route: Route, listener: Listener) -> None:
        self._route, self._listener = route, listener

    def open(self) -> None:
        self._connect(self._new_socket())
        self._listener.on_up()

    def send(self, command: Command) -> None:
        with suppress(zmq.Again):  # it has just broken, and the listener is about to hear so
            self._reader.socket.send(command.SerializeToString(), zmq.DONTWAIT)
        self._reader.look_soon()

    def close(self) -> None:
        self._reader.close()

    def _new_socket(self) -> "zmq.Socket[bytes]":
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        # At a high-water mark ZeroMQ would block or drop. server.max_queue is the bound.
        socket.set_hwm(0)
        # Greater than that of any earlier connection, whose last messages the shard may yet have to read.
        socket.set(zmq.ROUTING_ID, b"%020d" % time.monotonic_ns())
        return socket

    def _connect(self, socket: "zmq.Socket[bytes]") -> None:
        socket.connect(self._route.endpoint)
        self._reader = _Reader(socket, lambda frames: self._listener.on_output(StepOutput.FromString(frames[0])))


class RemoteLink(Link):
    """Encrypted, with each end known by its key. ZeroMQ must not reconnect by itself, which would hide a loss."""

    def __init__(self, route: Route, listener: Listener, credentials: Credentials) -> None:
        super().__init__(route, listener)
        self._credentials, self._loop = credentials, asyncio.get_running_loop()
        self._down_since: float | None = self._loop.time()

    def open(self) -> None:
        socket, (secret, timeout) = self._new_socket(), self._credentials
        options: dict[int, int | bytes] = {
            zmq.CURVE_SECRETKEY: z85.encode(secret),
            zmq.CURVE_PUBLICKEY: zmq.curve_public(z85.encode(secret)),
            zmq.CURVE_SERVERKEY: self._route.key,
            zmq.RECONNECT_IVL: -1,
            zmq.HEARTBEAT_IVL: int(timeout * 250),
            zmq.HEARTBEAT_TIMEOUT: int(timeout * 1000),
            zmq.IPV6: "[" in self._route.endpoint,
        }
        for option, value in options.items():
            socket.set(option, value)
        events = socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | _BROKEN, f"inproc://{time.monotonic_ns()}")
        self._events = _Reader(events, self._on_event)
        self._timer = self._loop.call_later(timeout, self._start_over)
        self._connect(socket)

    def close(self) -> None:
        self._timer.cancel()
        self._reader.socket.disable_monitor()
        self._events.close()
        super().close()

    def _on_event(self, frames: list[bytes]) -> None:
        self._timer.cancel()
        if parse_monitor_message(frames)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._down_since = None
            self._listener.on_up()
        else:
            self._timer = self._loop.call_later(
                _RETRY_AFTER if self._down_since else _VERDICT_PATIENCE, self._start_over
            )

    def _start_over(self) -> None:
        self.close()
        if self._down_since is None:
            log.warning("the link to a replica broke", extra={"replica": self._route.replica.index})
            self._down_since = self._loop.time()
            self._listener.on_down()
        elif self._loop.time() - self._down_since > _TIMEOUTS_UNTIL_UNREACHABLE * self._credentials.timeout:
            self._listener.on_unreachable()
        self.open()
