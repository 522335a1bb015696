"""How the supervisor hands clients' HTTP connections to a router, over a socket that carries descriptors.

The supervisor accepts each connection and keeps a descriptor for it, so the connection outlives any router. A new
router gets LISTENER, then INHERITED for each connection that is open, then END_OF_INHERITANCE, and from then on NEW.
Each connection comes with its slot, which is its place in the journal. The router sends a slot back when it is done.
"""

import socket
import struct
from enum import IntEnum
from typing import NamedTuple

# The supervisor accepts so many more than the limit, so that a router at its limit can answer probes and say no.
CONNECTIONS_OVER_THE_LIMIT = 32
SLOT = struct.Struct("<I")
_OFFER = struct.Struct("<BI")


class Kind(IntEnum):
    LISTENER = 0
    INHERITED = 1
    END_OF_INHERITANCE = 2  # comes without a descriptor
    NEW = 3


class Offer(NamedTuple):
    kind: Kind
    slot: int = 0
    descriptor: int | None = None


def send_offer(handover: socket.socket, offer: Offer) -> None:
    descriptors = [] if offer.descriptor is None else [offer.descriptor]
    socket.send_fds(handover, [_OFFER.pack(offer.kind, offer.slot)], descriptors)


def receive_offer(handover: socket.socket) -> Offer:
    """A descriptor is missing if the receiver has no room for it."""
    message, descriptors, _, _ = socket.recv_fds(handover, _OFFER.size, 1)
    if not message:
        raise EOFError
    kind, slot = _OFFER.unpack(message)
    return Offer(Kind(kind), slot, descriptors[0] if descriptors else None)
