"""A file in memory to which processes append records, and which all of them map read-only.

A record is a header, a description and some blobs, each blob at a multiple of 64 bytes. Its header is written last, so
the record of a writer that died does not exist, and the next writer takes its place. Readers take no lock.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import struct
import time
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from shard.models.mapped_files import MADV_POPULATE_READ
from shard_kernels.packed.scheme import round_up
from shard_proto.progress import Progress

ALIGNMENT = 64  # a cache line, and the widest vector
_CHECKSUM = struct.Struct("<I")  # of the lengths and the description
_LENGTHS = struct.Struct("<IQ")  # of the description, and of the whole record
_HEADER_BYTES = _CHECKSUM.size + _LENGTHS.size
_MOST_DESCRIPTION_BYTES = 1 << 16
_HUGE_PAGE = 2 << 20
_CHUNK_BYTES = 64 << 20  # between two signs of progress
_PATIENCE = 2.0  # seconds for which the lock's holder may write nothing
_LOCK_POLL = 0.002

_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25  # since Linux 6.1

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class Record(NamedTuple):
    description: bytes
    start: int  # of its first blob


class RecordFile:
    """Whatever goes wrong raises an OSError, and leaves the records so far intact."""

    def __init__(self, path: str, progress: Progress, clock: Callable[[], float] = time.monotonic) -> None:
        self._progress = progress
        self._clock = clock
        self._descriptor = os.open(path, os.O_RDWR)
        weakref.finalize(self, os.close, self._descriptor)
        self.memory = _map_with_room_to_grow(self._descriptor)
        self._end = 0  # of the records that have been read
        self._stuck_at_size: int | None = None  # the file's size when a wait for the lock last ran out

    def read_new(self) -> list[Record]:
        """Those that have been added since the last call. Their blobs are mapped, so that reading them never faults."""
        start = self._end
        records = []
        while record := self._read_next():
            records.append(record)
        self._populate(start, self._end)
        return records

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Raises a BlockingIOError if another process has the lock and does not get on, as when it is stopped."""
        size = -1
        grew_at = 0.0
        while not self._try_to_lock():
            size_now = os.fstat(self._descriptor).st_size
            if size_now != size:
                size = size_now
                grew_at = self._clock()
            if size == self._stuck_at_size or self._clock() - grew_at > _PATIENCE:
                self._stuck_at_size = size
                raise BlockingIOError(errno.EAGAIN, "another shard has stopped while it was writing")
            self._progress.advance()
            time.sleep(_LOCK_POLL)
        try:
            yield
        finally:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def append(self, description: bytes, blobs: Sequence[memoryview]) -> None:
        """The caller has the lock, and has called `read_new` since taking it."""
        if any(os.pread(self._descriptor, _HEADER_BYTES, self._end)):  # others may be using what lies beyond
            raise OSError(errno.EBADMSG, "a record is damaged")
        position = self._end + round_up(_HEADER_BYTES + len(description), ALIGNMENT)
        end = position + sum(round_up(len(blob), ALIGNMENT) for blob in blobs)
        if end > len(self.memory):
            raise OSError(errno.EFBIG, "it would outgrow the machine's memory")
        os.ftruncate(self._descriptor, self._end)  # frees what a dead writer left
        try:
            for blob in blobs:
                self._write(blob, position)
                position += round_up(len(blob), ALIGNMENT)
            os.ftruncate(self._descriptor, end)
            self._write(memoryview(description), self._end + _HEADER_BYTES)
        except OSError:
            os.ftruncate(self._descriptor, self._end)
            raise
        lengths = _LENGTHS.pack(len(description), end - self._end)
        self._write(memoryview(_CHECKSUM.pack(zlib.crc32(lengths + description)) + lengths), self._end)
        self._gather_into_huge_pages(self._end, end)

    def _read_next(self) -> Record | None:
        header = os.pread(self._descriptor, _HEADER_BYTES, self._end)
        if len(header) < _HEADER_BYTES:
            return None
        lengths = header[_CHECKSUM.size :]
        description_bytes, record_bytes = _LENGTHS.unpack(lengths)
        if not 0 < description_bytes <= _MOST_DESCRIPTION_BYTES:
            return None
        description = os.pread(self._descriptor, description_bytes, self._end + _HEADER_BYTES)
        if _CHECKSUM.pack(zlib.crc32(lengths + description)) != header[: _CHECKSUM.size]:
            return None
        if self._end + record_bytes > min(len(self.memory), os.fstat(self._descriptor).st_size):
            return None
        record = Record(description, self._end + round_up(_HEADER_BYTES + description_bytes, ALIGNMENT))
        self._end += record_bytes
        return record

    def _try_to_lock(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _write(self, data: memoryview, position: int) -> None:
        written = 0
        while written < len(data):
            written += os.pwrite(self._descriptor, data[written : written + _CHUNK_BYTES], position + written)
            self._progress.advance()

    def _gather_into_huge_pages(self, start: int, end: int) -> None:
        """Where the kernel can. They are quicker to read, and a restarted shard maps them in no time."""
        self._advise(_MADV_COLLAPSE, start - start % _HUGE_PAGE, end - end % _HUGE_PAGE)

    def _populate(self, start: int, end: int) -> None:
        if start == end:
            return
        start -= start % mmap.PAGESIZE
        if not self._advise(MADV_POPULATE_READ, start, end):  # on an older kernel, touch each page
            bytes(memoryview(self.memory)[start : end : mmap.PAGESIZE])

    def _advise(self, advice: int, start: int, end: int) -> bool:
        """Returns whether the kernel took all of it."""
        failures = 0
        for chunk in range(start, end, _CHUNK_BYTES):
            failures += _libc.madvise(ctypes.addressof(self.memory) + chunk, min(_CHUNK_BYTES, end - chunk), advice)
            self._progress.advance()
        return not failures


def _map_with_room_to_grow(descriptor: int) -> "ctypes.Array[ctypes.c_uint8]":
    """Python's mmap can neither reach past a file's end nor align it for huge pages. This takes only addresses."""

    def map_at(address: int | None, size: int, flags: int) -> int:
        mapped = int(_libc.mmap(address, size, mmap.PROT_READ, mmap.MAP_SHARED | flags, descriptor, 0))
        if mapped == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return mapped

    size = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    reserved = map_at(None, size + _HUGE_PAGE, 0)
    aligned = map_at(round_up(reserved, _HUGE_PAGE), size, _MAP_FIXED)
    _libc.madvise(reserved, size + _HUGE_PAGE, mmap.MADV_DONTDUMP)
    _libc.madvise(aligned, size, mmap.MADV_HUGEPAGE)
    memory = (ctypes.c_uint8 * size).from_address(aligned)
    weakref.finalize(memory, _libc.munmap, reserved, size + _HUGE_PAGE).atexit = False  # threads may still read it
    return memory
