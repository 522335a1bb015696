"""What is kept of an answer, so that another router can go on with it."""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from launcher.router.requests.key import ANYONE, Key
from launcher.router.requests.prepared import PreparedCall
from shard_proto.v1.engine_pb2 import Token

_ENTRY = struct.Struct("<HI")  # a choice, and the length of its token's message


class Begun(NamedTuple):
    call: PreparedCall
    arrived_at: float  # on the monotonic clock, which all processes share
    key: Key = ANYONE  # the next router could not tell it from the request, if a reload has changed its secret


class Record:
    """This one keeps nothing, and is for connections that end with their router."""

    is_kept = False
    size = 0  # of the batches, in bytes

    # What an earlier router left:
    takeovers = 0
    may_be_harmful = False  # whether that router crashed while it had the request
    begun: Begun | None = None
    batches: Sequence[bytes] = ()

    def claim(self) -> None:
        """Says that the call in `begun` is live again."""

    def add_begun(self, begun: Begun) -> None:
        pass

    def add_batch(self, entries: bytes) -> None:
        """Is called before anything that follows from these tokens is sent."""


def encode_entry(choice: int, token: Token) -> bytes:
    message = token.SerializeToString()
    return _ENTRY.pack(choice, len(message)) + message


def decode_entries(entries: bytes) -> Iterator[tuple[int, Token]]:
    offset = 0
    while offset < len(entries):
        choice, length = _ENTRY.unpack_from(entries, offset)
        offset += _ENTRY.size + length
        yield choice, Token.FromString(entries[offset - length : offset])
