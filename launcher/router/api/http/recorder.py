"""What a connection writes to the journal about its current request. Each entry precedes what it stands for.

    RECEIVED     bytes of the request, before the parser sees them
    BEGUN        the prepared call, before any job of it is submitted
    BATCH        tokens, before they are spelt; replaying them gives the same bytes in the same chunks
    UNREPEATABLE a worker's answer begins, which would be other bytes a second time
    LAST_WRITE   the bytes that end the response, which is all of one that is no stream
    TAKEOVER     a router went on with the request
    GIVEN_UP     no router can

A write waits until the one before it has reached the kernel. So everything before LAST_WRITE is sure to have been sent.
"""

import logging
import pickle
import struct
from collections.abc import Callable
from contextlib import suppress

from launcher.router.answers.record import Begun, Record
from launcher.router.api.http.journal import Journal, Kind, Slot

log = logging.getLogger(__name__)

RECEIVED = struct.Struct("<QQ")  # the connection's bytes: read up to the end of this entry, and written before it
LAST_WRITE = struct.Struct("<Q?")  # the bytes written before it, and whether the connection closes after it
UNREPEATABLE = struct.Struct("<Q")  # the bytes written before it


class Recorder(Record):
    """It is the `Record` of each request on its connection in turn."""

    is_kept = True

    def __init__(self, journal: Journal, slot: Slot, read: int = 0, written: int = 0) -> None:
        self.read = read
        self.written = written  # including what waits in the transport
        self.on_claimed: Callable[[], None] | None = None
        self._journal = journal
        self._slot = slot
        self._is_recording = True

    def landing(self) -> memoryview:
        self._journal.claim_landing(self._slot.number, self.read)
        return self._journal.landing

    def add_received(self, count: int) -> bytes:
        """Takes so many bytes out of the landing."""
        data = bytes(self._journal.landing[:count])
        self.read += count
        self._append(Kind.RECEIVED, RECEIVED.pack(self.read, self.written) + data)
        self._journal.free_landing()
        return data

    def claim(self) -> None:
        if self.on_claimed:
            self.on_claimed()
            self.on_claimed = None

    def add_begun(self, begun: Begun) -> None:
        self._append(Kind.BEGUN, pickle.dumps(begun, pickle.HIGHEST_PROTOCOL))

    def add_batch(self, entries: bytes) -> None:
        self.size += len(entries)
        self._append(Kind.BATCH, entries)

    def add_unrepeatable(self) -> None:
        self._append(Kind.UNREPEATABLE, UNREPEATABLE.pack(self.written))

    def add_last_write(self, data: bytes, *, closes: bool) -> None:
        self._append(Kind.LAST_WRITE, LAST_WRITE.pack(self.written, closes) + data)

    def add_takeover(self, *, after_crash: bool) -> None:
        self._append(Kind.TAKEOVER, bytes([after_crash]))

    def give_up(self, *, has_request: bool) -> None:
        """Until `start_afresh`, the next router can only close the connection."""
        self._append(Kind.GIVEN_UP, bytes([has_request]))
        self._is_recording = False

    def forget_request(self) -> None:
        self.claim()
        self.size = 0
        self.takeovers = 0
        self.may_be_harmful = False
        self.begun = None
        self.batches = ()

    def start_afresh(self) -> None:
        """For when all that was read has been answered, and all of that has reached the kernel."""
        self._slot.clear()
        self._is_recording = True

    def close(self) -> None:
        """Its slot may be another connection's from now on."""
        self.claim()
        self._is_recording = False
        self._slot.clear()

    def _append(self, kind: Kind, payload: bytes) -> None:
        if not self._is_recording:
            return
        try:
            self._slot.append(kind, payload)
        except OSError as error:
            self._is_recording = False
            self._slot.clear()  # which makes room for the one entry that keeps the next router from guessing
            with suppress(OSError):
                self._slot.append(Kind.GIVEN_UP, bytes([True]))
            log.warning("a request cannot be journaled, and would end with this router", extra={"reason": str(error)})
