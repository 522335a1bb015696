"""The weight files, mapped into memory and watched for changes."""

import errno
import mmap
import os
import warnings
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from shard.checkpoint.stored import StoredTensor
from shard_proto.causes import Cause
from shard_proto.child import EXIT_TEMPORARY, Fault
from shard_proto.progress import Progress
from shard_proto.v1.control_pb2 import FileIdentity

_POPULATE_READ = 22  # MADV_POPULATE_READ, since Linux 5.14
_CHUNK = 8 << 20

warnings.filterwarnings("ignore", "The given buffer is not writable")


class WeightFiles:
    def __init__(self, identities: Iterable[FileIdentity], progress: Progress) -> None:
        self._progress = progress
        self._open: list[tuple[int, FileIdentity]] = []
        for identity in identities:
            try:
                self._open.append((os.open(identity.path, os.O_RDONLY), identity))
            except FileNotFoundError:
                raise _changed(identity, "was removed") from None
        self.verify()
        self._maps = {Path(each.path): mmap.mmap(fd, 0, access=mmap.ACCESS_READ) for fd, each in self._open}

    @property
    def paths(self) -> list[Path]:
        return list(self._maps)

    def verify(self) -> None:
        """Raises unless the open files are as preflight saw them. A rename over one leaves it intact."""
        for descriptor, identity in self._open:
            now = os.fstat(descriptor)
            if (now.st_ino, now.st_size, now.st_mtime_ns) != (identity.inode, identity.size, identity.mtime_ns):
                raise _changed(identity, "was replaced" if now.st_ino != identity.inode else "was modified")

    def view(self, stored: StoredTensor) -> Tensor:
        """The tensor where it lies. Nothing is read yet."""
        dtype = getattr(torch, stored.dtype)
        flat = torch.frombuffer(self._maps[stored.path], dtype=dtype, count=stored.span, offset=stored.offset)
        return flat.as_strided(stored.shape, stored.strides)

    def read_in(self, stored: StoredTensor, part: Tensor) -> None:
        """Brings a part of a view into memory in small chunks, so that a slow disk still shows progress."""
        memory, (start, end) = self._maps[stored.path], _extent(stored, part)
        weight, counted = part.numel() * part.element_size(), 0
        for at in range(start, end, _CHUNK):
            stop = min(end, at + _CHUNK)
            try:
                memory.madvise(_POPULATE_READ, at, stop - at)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    self.verify()
                    raise
                memory[at : stop : mmap.PAGESIZE]  # an older kernel: touch each page
            done = weight * (stop - start) // (end - start)
            self._progress.advance(done - counted)
            counted = done

    def release(self, stored: StoredTensor, part: Tensor) -> None:
        """Stops counting a part that has been copied elsewhere towards this process's memory."""
        start, end = _extent(stored, part)
        self._maps[stored.path].madvise(mmap.MADV_DONTNEED, start, end - start)


def _extent(stored: StoredTensor, part: Tensor) -> tuple[int, int]:
    start = stored.offset + int(part.storage_offset()) * part.element_size()
    last = sum((size - 1) * stride for size, stride in zip(part.shape, part.stride(), strict=True))
    return start - start % mmap.PAGESIZE, start + (last + 1) * part.element_size()


def _changed(identity: FileIdentity, how: str) -> Fault:
    return Fault(Cause.WEIGHTS_CHANGED, f"{identity.path} {how} after the server checked it", EXIT_TEMPORARY)
