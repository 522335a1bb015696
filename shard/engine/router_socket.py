"""The socket on which a replica waits for its router."""

from typing import NamedTuple

import zmq

from shard_proto.v1.control_pb2 import RemoteAccess, Route


class Listener(NamedTuple):
    socket: "zmq.Socket[bytes]"
    route: Route
    guard: object = None  # which must be kept alive


class _OnlyKey(NamedTuple):
    key: bytes

    def callback(self, _: str, key: bytes) -> bool:
        return key == self.key


def _socket(context: "zmq.Context[zmq.Socket[bytes]]") -> "zmq.Socket[bytes]":
    socket = context.socket(zmq.ROUTER)
    # No high-water mark, so nothing is dropped. The router bounds the requests, and so all that can queue.
    socket.set_hwm(0)
    socket.set(zmq.ROUTER_MANDATORY, 1)
    return socket


def listen_locally(path: str) -> Listener:
    (socket := _socket(zmq.Context.instance())).bind(endpoint := f"ipc://{path}")
    return Listener(socket, Route(endpoint=endpoint))


def listen_for(remote_access: RemoteAccess) -> Listener:
    """Encrypted with CurveZMQ, under a key of this start's own, and open only to the router's key."""
    from zmq.auth.thread import ThreadAuthenticator

    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    (guard := ThreadAuthenticator(context)).start()
    guard.configure_curve_callback("*", _OnlyKey(remote_access.router_key))
    socket, (public, secret) = _socket(context), zmq.curve_keypair()
    socket.set(zmq.CURVE_SERVER, 1)
    socket.set(zmq.CURVE_SECRETKEY, secret)
    socket.set(zmq.HEARTBEAT_IVL, int(remote_access.timeout * 250))
    socket.set(zmq.HEARTBEAT_TIMEOUT, int(remote_access.timeout * 1000))
    socket.set(zmq.IPV6, is_ipv6 := ":" in remote_access.host)
    socket.bind(f"tcp://[{remote_access.host}]:*" if is_ipv6 else f"tcp://{remote_access.host}:*")
    return Listener(socket, Route(endpoint=socket.getsockopt_string(zmq.LAST_ENDPOINT), key=public), guard)
