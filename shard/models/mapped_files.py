"""The weight files, mapped into memory and watched for changes."""

import errno
import mmap
import os
import warnings
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from shard.checkpoint.identity import have_same_bytes, identify, is_untouched
from shard.checkpoint.stored import StoredTensor
from shard_proto.causes import Cause
from shard_proto.child import EXIT_TEMPORARY, Fault
from shard_proto.progress import Progress
from shard_proto.v1.control_pb2 import FileIdentity

MADV_POPULATE_READ = 22  # since Linux 5.14
_CHUNK_BYTES = 8 << 20

warnings.filterwarnings("ignore", "The given buffer is not writable")


class WeightFiles:
    def __init__(self, identities: Iterable[FileIdentity], progress: Progress) -> None:
        self._progress = progress
        self._identities: dict[int, FileIdentity] = {}  # by descriptor, each of which stays open for good
        for identity in identities:
            try:
                self._identities[os.open(identity.path, os.O_RDONLY)] = identity
            except FileNotFoundError:
                raise _changed(identity, "was removed") from None
        self.verify()
        self._maps = {
            Path(identity.path): mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
            for descriptor, identity in self._identities.items()
        }

    @property
    def paths(self) -> list[Path]:
        return list(self._maps)

    def verify(self) -> None:
        """Raises unless the open files have the bytes that preflight saw. Renaming a file over one leaves it intact."""
        for descriptor, known in self._identities.items():
            if is_untouched(known, os.fstat(descriptor)):
                continue
            now = identify(known.path, descriptor, known.stride, self._progress.advance)
            if not have_same_bytes([known], [now]):
                raise _changed(known, "was modified" if now.inode == known.inode else "was replaced")
            self._identities[descriptor] = now

    def view(self, stored: StoredTensor) -> Tensor:
        """The tensor where it lies in the file. Nothing is read yet."""
        return view_of(stored, self._maps[stored.path])

    def read_in(self, stored: StoredTensor, part: Tensor, *, counts: bool = True) -> None:
        """Brings a part of a view into memory in small chunks, so that a slow disk still shows progress.

        `counts` says whether its bytes count as loaded.
        """
        start, end = _byte_range(stored, part)
        part_bytes = part.nbytes if counts else 0  # less than its range, if it has only some columns
        reported = 0
        for chunk_start in range(start, end, _CHUNK_BYTES):
            chunk_end = min(end, chunk_start + _CHUNK_BYTES)
            self._populate(self._maps[stored.path], chunk_start, chunk_end)
            done = part_bytes * (chunk_end - start) // (end - start)
            self._progress.advance(done - reported)
            reported = done

    def evict(self, stored: StoredTensor, part: Tensor) -> None:
        """Stops counting a part towards this process's memory. If it is used again, it is read in again."""
        start, end = _byte_range(stored, part)
        self._maps[stored.path].madvise(mmap.MADV_DONTNEED, start, end - start)

    def _populate(self, memory: mmap.mmap, start: int, end: int) -> None:
        try:
            memory.madvise(MADV_POPULATE_READ, start, end - start)
        except OSError as error:
            if error.errno != errno.EINVAL:
                self.verify()  # a truncated file is the likeliest reason, and the clearer message
                raise
            memory[start : end : mmap.PAGESIZE]  # on an older kernel, touch each page


def view_of(stored: StoredTensor, content: mmap.mmap | bytearray) -> Tensor:
    """`content` is that of the tensor's whole file."""
    flat = torch.frombuffer(content, dtype=getattr(torch, stored.dtype), count=stored.span, offset=stored.offset)
    return flat.as_strided(stored.shape, stored.strides)


def _byte_range(stored: StoredTensor, part: Tensor) -> tuple[int, int]:
    """In the file, from the start of the page of the part's first element to the end of its last."""
    first = stored.offset + int(part.storage_offset()) * part.element_size()
    elements_spanned = 1 + sum((size - 1) * stride for size, stride in zip(part.shape, part.stride(), strict=True))
    return first - first % mmap.PAGESIZE, first + elements_spanned * part.element_size()


def _changed(identity: FileIdentity, how: str) -> Fault:
    return Fault(Cause.WEIGHTS_CHANGED, f"{identity.path} {how} after the server checked it", EXIT_TEMPORARY)
