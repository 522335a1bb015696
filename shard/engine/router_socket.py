"""The socket on which a replica waits for its router."""

import os
from typing import TYPE_CHECKING, NamedTuple

import zmq

from shard_proto.local_sockets import socket_name
from shard_proto.v1.control_pb2 import RemoteAccess, Route

if TYPE_CHECKING:
    from zmq.auth.thread import ThreadAuthenticator

_HEARTBEATS_PER_TIMEOUT = 4


class RouterSocket(NamedTuple):
    socket: "zmq.Socket[bytes]"
    route: Route  # how the router reaches the socket
    guard: "ThreadAuthenticator | None" = None  # checks the key of each peer, and must live as long as the socket


class _OnlyKey(NamedTuple):
    """A provider of credentials for ZeroMQ's authenticator that accepts one public key."""

    key: bytes

    def callback(self, _domain: str, key: bytes) -> bool:
        return key == self.key


def listen_locally(rendezvous: str) -> RouterSocket:
    """Listens on a Unix socket, for a router of this user on this machine."""
    endpoint = f"ipc://@{socket_name(rendezvous, 'router')}"
    socket = _new_socket(zmq.Context.instance())
    socket.set(zmq.IPC_FILTER_UID, os.geteuid())
    socket.bind(endpoint)
    return RouterSocket(socket, Route(endpoint=endpoint))


def listen_for(remote_access: RemoteAccess) -> RouterSocket:
    """Listens on TCP, encrypted with CurveZMQ under a new key, and accepts only the router's key."""
    from zmq.auth.thread import ThreadAuthenticator  # only a shard in a cluster pays for this import

    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    guard = ThreadAuthenticator(context)
    guard.start()
    guard.configure_curve_callback("*", _OnlyKey(remote_access.router_key))

    public_key, secret_key = zmq.curve_keypair()
    socket = _new_socket(context)
    socket.set(zmq.CURVE_SERVER, 1)
    socket.set(zmq.CURVE_SECRETKEY, secret_key)
    timeout_ms = int(remote_access.timeout * 1000)
    socket.set(zmq.HEARTBEAT_IVL, timeout_ms // _HEARTBEATS_PER_TIMEOUT)
    socket.set(zmq.HEARTBEAT_TIMEOUT, timeout_ms)

    is_ipv6 = ":" in remote_access.host
    host = f"[{remote_access.host}]" if is_ipv6 else remote_access.host
    socket.set(zmq.IPV6, is_ipv6)
    socket.bind(f"tcp://{host}:*")
    route = Route(endpoint=socket.getsockopt_string(zmq.LAST_ENDPOINT), key=public_key)
    return RouterSocket(socket, route, guard)


def _new_socket(context: "zmq.Context[zmq.Socket[bytes]]") -> "zmq.Socket[bytes]":
    socket = context.socket(zmq.ROUTER)
    # With no high-water mark, nothing is dropped. The router bounds the requests, and so all that can queue.
    socket.set_hwm(0)
    socket.set(zmq.ROUTER_MANDATORY, 1)  # a send to a router that is gone fails, which is how the shard finds out
    return socket
