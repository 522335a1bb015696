"""Files that appear whole or not at all, and locks that end with the process that holds them."""

import fcntl
import os
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

from launcher.history.format import MAX_FILE_BYTES

_PARTIAL_PREFIX = "partial-"
_PRIVATE = 0o700


def write_whole(path: Path, data: bytes, lock_holder: socket.socket | None = None) -> None:
    """Returns once the file would survive a loss of power. With `lock_holder`, it stays locked until that is closed.

    The holder is one end of a socket pair, and the descriptor stays in the pair's queue. If it were open in this
    process, each new child would have to close its copy, and closing a file waits for a mount that hangs.
    """
    try:
        _write_and_rename(path, data, lock_holder)
    except FileNotFoundError:  # there is no folder yet, or the file was swept in the moment before it was locked
        path.parent.parent.mkdir(_PRIVATE, parents=True, exist_ok=True)
        path.parent.mkdir(_PRIVATE, exist_ok=True)
        _write_and_rename(path, data, lock_holder)
    sync_folder(path.parent)


def _write_and_rename(path: Path, data: bytes, lock_holder: socket.socket | None) -> None:
    descriptor, partial = tempfile.mkstemp(prefix=_PARTIAL_PREFIX, dir=path.parent)
    try:
        with suppress(OSError):  # without locks, no file is ever taken for abandoned
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        while data:
            data = data[os.write(descriptor, data) :]
        os.fsync(descriptor)
        if lock_holder:
            socket.send_fds(lock_holder, [b"."], [descriptor])
        os.rename(partial, path)
    except OSError:
        with suppress(OSError):
            os.unlink(partial)
        raise
    finally:
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    with suppress(OSError):  # some file systems cannot
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read(path: Path) -> bytes:
    with open(path, "rb", opener=_open) as file:
        data = file.read(MAX_FILE_BYTES + 1) or b""
    if len(data) > MAX_FILE_BYTES:
        raise OSError(0, "larger than any that this release writes")
    return data


def is_abandoned(path: Path) -> bool:
    """Whether its writer has ended and left it behind. A pid could not tell: every container has a pid 1."""
    try:
        with open(path, "rb", opener=_open) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return os.path.samestat(os.fstat(file.fileno()), path.stat())  # the writer may just have removed it
    except OSError:
        return False


def remove_abandoned_partial_files(folder: Path) -> None:
    for path in folder.glob(f"{_PARTIAL_PREFIX}*"):
        if is_abandoned(path):
            with suppress(OSError):
                path.unlink()


def _open(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)  # a named pipe would otherwise wait for a writer
