"""Tells whether a weight file still holds the bytes that preflight saw, whatever has happened to its times or inode."""

import math
import os
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

from shard_proto.v1.control_pb2 import FileIdentity

_BLOCK_BYTES = 1 << 20
# Of a larger checkpoint, blocks at even distances are read. Training changes bytes all over a file.
_MOST_BYTES_READ = 512 << 20


def identify_files(paths: Sequence[Path], on_progress: Callable[[], None]) -> list[FileIdentity]:
    total_bytes = sum(path.stat().st_size for path in paths)
    stride = max(1, math.ceil(total_bytes / _MOST_BYTES_READ))
    identities = []
    for path in paths:
        with path.open("rb") as file:
            identities.append(identify(str(path), file.fileno(), stride, on_progress))
    return identities


def identify(path: str, descriptor: int, stride: int, on_progress: Callable[[], None]) -> FileIdentity:
    stat = os.fstat(descriptor)  # before the bytes, so that a write meanwhile shows at the next look
    checksum = 0
    for offset in range(0, stat.st_size, stride * _BLOCK_BYTES):
        checksum = zlib.crc32(os.pread(descriptor, _BLOCK_BYTES, offset), checksum)
        on_progress()
    return FileIdentity(
        path=path, inode=stat.st_ino, size=stat.st_size, mtime_ns=stat.st_mtime_ns, checksum=checksum, stride=stride
    )


def is_untouched(identity: FileIdentity, stat: os.stat_result) -> bool:
    return (stat.st_ino, stat.st_size, stat.st_mtime_ns) == (identity.inode, identity.size, identity.mtime_ns)


def have_same_bytes(old: Sequence[FileIdentity], new: Sequence[FileIdentity]) -> bool:
    """As far as the checksums tell."""
    return list(map(_contents, old)) == list(map(_contents, new))


def surely_have_same_bytes(old: Sequence[FileIdentity], new: Sequence[FileIdentity]) -> bool:
    """Also false for a file that was written to, if its checksum covers only samples."""
    is_read_whole = all(identity.stride == 1 for identity in new)
    return have_same_bytes(old, new) if is_read_whole else list(old) == list(new)


def _contents(identity: FileIdentity) -> tuple[str, int, int]:
    return identity.path, identity.size, identity.checksum
