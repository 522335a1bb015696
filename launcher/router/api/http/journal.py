"""The journal's file: a sparse one in the supervisor's memory, with a slot of entries for each connection.

It is written for a process that may be killed at any instruction. An entry counts only once its last byte is there,
which is never zero. And bytes are read from a connection straight into the file's first pages, the landing, so there is
no moment at which they are only in the router's own memory.
"""

import ctypes
import mmap
import os
import struct
from collections.abc import Iterator
from enum import IntEnum

LANDING_BYTES = 1 << 16
_SLOT_BYTES = 1 << 36
_HEADER = struct.Struct("<BQ")  # an entry's kind, and the length of its payload
_LAST_BYTE = b"\x01"
_LANDING_HEADER = struct.Struct("<QQ")  # how many bytes the connection had given before, and its slot or else 0
_PUNCH_HOLE_AND_KEEP_SIZE = 3  # from fallocate(2)

_fallocate = ctypes.CDLL(None).fallocate64
_fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


class Kind(IntEnum):
    RECEIVED = 1
    BEGUN = 2
    BATCH = 3
    LAST_WRITE = 4
    TAKEOVER = 5
    GIVEN_UP = 6
    UNREPEATABLE = 7


class Journal:
    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDWR)
        size = _LANDING_HEADER.size + LANDING_BYTES
        os.posix_fallocate(self.descriptor, 0, size)
        self._mapped = mmap.mmap(self.descriptor, size)
        self.landing = memoryview(self._mapped)[_LANDING_HEADER.size :]

    @property
    def landing_owner(self) -> tuple[int, int]:
        """The slot that was being read into the landing, and how many bytes had been read from it before."""
        read_before, slot = _LANDING_HEADER.unpack_from(self._mapped)
        return slot, read_before

    def claim_landing(self, slot: int, read_before: int) -> None:
        _LANDING_HEADER.pack_into(self._mapped, 0, read_before, slot)

    def free_landing(self) -> None:
        self._mapped[_LANDING_HEADER.size // 2 : _LANDING_HEADER.size] = bytes(_LANDING_HEADER.size // 2)


class Slot:
    """`number` is that of a descriptor, and so never 0, which is where the landing is."""

    def __init__(self, journal: Journal, number: int) -> None:
        self.number = number
        self.size = 0
        self._descriptor = journal.descriptor
        self._start = number * _SLOT_BYTES

    def append(self, kind: Kind, payload: bytes) -> None:
        entry = _HEADER.pack(kind, len(payload)) + payload + _LAST_BYTE
        if os.pwrite(self._descriptor, entry, self._start + self.size) != len(entry):
            raise OSError("the journal is full")
        self.size += len(entry)

    def clear(self) -> None:
        self.size = 0
        self._cut_off()

    def read(self) -> Iterator[tuple[Kind, bytes]]:
        """Those that an earlier router wrote. Appending goes on after them."""
        with open(self._descriptor, "rb", closefd=False) as file:
            file.seek(self._start)
            while (header := file.read(_HEADER.size)).strip(b"\0") and len(header) == _HEADER.size:
                kind, length = _HEADER.unpack(header)
                payload = file.read(length)
                if file.read(1) != _LAST_BYTE:
                    break
                self.size += _HEADER.size + length + 1
                yield Kind(kind), payload
        self._cut_off()

    def _cut_off(self) -> None:
        _fallocate(self._descriptor, _PUNCH_HOLE_AND_KEEP_SIZE, self._start + self.size, _SLOT_BYTES - self.size)
