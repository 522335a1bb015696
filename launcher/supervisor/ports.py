"""Claims the server's ports before anything loads."""

import errno
import ipaddress
import socket

from launcher.config.schema import ServerConfig
from launcher.errors import StartError
from shard_proto.child import EXIT_CONFIG, EXIT_TEMPORARY


class Ports:
    """The HTTP socket listens here and outlives any router, so a client waits in its backlog and is never refused.
    gRPC cannot adopt a socket: its port is only bound, which proves it free and lets the router bind it too."""

    def __init__(self, config: ServerConfig) -> None:
        host = config.host.strip("[]")
        grpc_port = config.grpc_port if config.grpc_port is not None else config.http_port and config.http_port + 1
        if grpc_port > 65535 or (grpc_port and grpc_port == config.http_port):
            raise StartError(
                f"server.grpc_port cannot be {grpc_port}; set it to a free port other than server.http_port"
            )
        self.http = _bind(host, config.http_port, "server.http_port", listen=True)
        self._grpc = _bind(host, grpc_port, "server.grpc_port", listen=False)
        self.host, self.http_port = self.http.getsockname()[:2]
        self.grpc_port: int = self._grpc.getsockname()[1]

    @property
    def exposed(self) -> bool:
        return not ipaddress.ip_address(self.host).is_loopback

    def address(self, port: int, *, for_clients: bool = False) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host) if for_clients else self.host
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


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
            sock.listen(2048)
    except OSError as error:
        advice = {
            errno.EADDRINUSE: f"stop whatever holds it, or change {key}",
            errno.EACCES: f"ports below 1024 need privileges; change {key}",
        }.get(error.errno or 0, "server.host must be an address of this machine")
        code = EXIT_TEMPORARY if error.errno in (errno.EADDRINUSE, errno.EADDRNOTAVAIL) else EXIT_CONFIG
        raise StartError(f"cannot listen on {host} port {port}: {error.strerror}; {advice}", exit_code=code) from None
    return sock
