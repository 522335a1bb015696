"""Claims the server's ports before anything loads."""

import errno
import ipaddress
import socket

from launcher.config.schema import ServerConfig
from launcher.errors import StartError
from shard_proto.child import EXIT_CONFIG, EXIT_TEMPORARY

_ANY_FREE_PORT = 0
_HIGHEST_PORT = 65535
_BACKLOG = 2048
_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Ports:
    """The HTTP socket listens here and outlives any router, so a client waits in its backlog and is never refused.

    gRPC cannot adopt a socket. Its port is only bound, which proves it free and lets the router bind it too.
    """

    def __init__(self, config: ServerConfig) -> None:
        host = config.host.strip("[]")
        grpc_port = _choose_grpc_port(config)
        self.http = _bind(host, config.http_port, "server.http_port", listen=True)
        self._grpc = _bind(host, grpc_port, "server.grpc_port", listen=False)
        self.host: str = self.http.getsockname()[0]
        self.http_port: int = self.http.getsockname()[1]
        self.grpc_port: int = self._grpc.getsockname()[1]

    @property
    def exposed(self) -> bool:
        return not ipaddress.ip_address(self.host).is_loopback

    def address(self, port: int, *, for_clients: bool = False) -> str:
        host = self.host
        if for_clients:
            host = _LOOPBACK_FOR_WILDCARD.get(host, host)
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _choose_grpc_port(config: ServerConfig) -> int:
    if config.grpc_port is not None:
        port = config.grpc_port
    elif config.http_port == _ANY_FREE_PORT:
        port = _ANY_FREE_PORT
    else:
        port = config.http_port + 1
    collides = port != _ANY_FREE_PORT and port == config.http_port
    if collides or port > _HIGHEST_PORT:
        raise StartError(f"server.grpc_port cannot be {port}; set it to a free port other than server.http_port")
    return port


def _bind(host: str, port: int, key: str, *, listen: bool) -> socket.socket:
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
    except (OSError, UnicodeError) as error:
        raise StartError(f"server.host {host!r} is not an address or a known name ({error})") from None
    try:
        sock = socket.socket(family, socket.SOCK_STREAM)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(address)
        if listen:
            sock.listen(_BACKLOG)
    except OSError as error:
        message = f"cannot listen on {host} port {port}: {error.strerror}; {_advice(error, key)}"
        is_temporary = error.errno in (errno.EADDRINUSE, errno.EADDRNOTAVAIL)
        raise StartError(message, exit_code=EXIT_TEMPORARY if is_temporary else EXIT_CONFIG) from None
    return sock


def _advice(error: OSError, key: str) -> str:
    if error.errno == errno.EADDRINUSE:
        return f"stop whatever holds it, or change {key}"
    if error.errno == errno.EACCES:
        return f"ports below 1024 need privileges; change {key}"
    return "server.host must be an address of this machine"
