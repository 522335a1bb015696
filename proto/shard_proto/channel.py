"""Protobuf messages over a stream socket, each after its length."""

import socket
import struct
from typing import Generic, TypeVar

from google.protobuf.message import Message

_LENGTH = struct.Struct("<I")
_READ_BYTES = 1 << 20
Incoming = TypeVar("Incoming", bound=Message)


class Channel(Generic[Incoming]):
    """Works on blocking and non-blocking sockets; on the latter, call `flush` while `backlog` remains."""

    def __init__(self, sock: socket.socket, incoming: type[Incoming]) -> None:
        self.socket = sock
        self.closed = False  # by the peer
        self._incoming = incoming
        self._received = bytearray()
        self._unsent = bytearray()

    @property
    def backlog(self) -> int:
        return len(self._unsent)

    def send(self, message: Message) -> None:
        data = message.SerializeToString()
        self._unsent += _LENGTH.pack(len(data)) + data
        self.flush()

    def flush(self) -> None:
        try:
            while self._unsent:
                sent = self.socket.send(self._unsent, socket.MSG_NOSIGNAL)
                del self._unsent[:sent]
        except BlockingIOError:
            pass
        except ConnectionError:  # the peer is gone, which its supervisor or keeper deals with
            self._unsent.clear()

    def receive(self, *, wait: bool = False) -> list[Incoming]:
        """The messages that one read completes."""
        flags = 0 if wait else socket.MSG_DONTWAIT
        try:
            data = self.socket.recv(_READ_BYTES, flags)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        self.closed = not data
        self._received += data
        return self._take_complete_messages()

    def _take_complete_messages(self) -> list[Incoming]:
        messages = []
        while len(self._received) >= _LENGTH.size:
            (length,) = _LENGTH.unpack_from(self._received)
            end = _LENGTH.size + length
            if len(self._received) < end:
                break
            body = bytes(self._received[_LENGTH.size : end])
            messages.append(self._incoming.FromString(body))
            del self._received[:end]
        return messages
