"""How far a TCP connection has come, as the kernel counts it. That stays true when a process dies between two lines."""

import fcntl
import socket
import struct
import termios
from typing import NamedTuple

# From struct tcp_info: its state, tcpi_bytes_acked and tcpi_bytes_received.
_TCP_INFO = struct.Struct("=B119xQQ")
_ESTABLISHED = 1
_INT = struct.Struct("i")


class Counts(NamedTuple):
    """Of bytes, since the connection began."""

    read: int  # by any process on this side
    written: int
    acknowledged: int  # by the other side


def counts(connection: socket.socket) -> Counts | None:
    """None if either side has closed it."""
    try:
        while True:
            info = _info(connection)
            unread = _queued(connection, termios.FIONREAD)
            unacknowledged = _queued(connection, termios.TIOCOUTQ)
            if _info(connection) == info:  # otherwise a packet came in between
                break
    except OSError:
        return None
    state, acknowledged, received = info
    if state != _ESTABLISHED:
        return None
    return Counts(received - unread, acknowledged + unacknowledged, acknowledged)


def _info(connection: socket.socket) -> tuple[int, ...]:
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    return _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))


def _queued(connection: socket.socket, request: int) -> int:
    return int(_INT.unpack(fcntl.ioctl(connection.fileno(), request, bytes(_INT.size)))[0])
