"""A private folder for one run's sockets and files."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from launcher.errors import StartError

_PREFIX = "shardkeeper-run-"
_LOCK_MARK = "locked"  # made once the folder is locked, so that a folder just being set up is never swept
_LONGEST_PARENT = 55  # a Unix socket's path holds 107 bytes


@contextmanager
def run_directory() -> Iterator[Path]:
    """Locked while the launcher lives, so the next start can tell which folders a killed run left behind."""
    folder = _make_folder()
    lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with suppress(OSError):  # without locks, nothing is ever swept
            fcntl.flock(lock, fcntl.LOCK_EX)
            (folder / _LOCK_MARK).touch()
        _sweep(folder.parent)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(lock)


def _make_folder() -> Path:
    parents = [os.environ.get("RUNTIME_DIRECTORY", ""), os.environ.get("TMPDIR", ""), "/tmp", "/dev/shm"]
    for parent in parents:
        if parent.startswith("/") and len(os.fsencode(parent)) <= _LONGEST_PARENT:
            with suppress(OSError):
                return Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    raise StartError("no folder for sockets: /tmp and /dev/shm are not writable; set TMPDIR to a short path that is")


def _sweep(parent: Path) -> None:
    """Removes the folders of this user's runs that hold their lock no longer."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if folder.lstat().st_uid != os.getuid() or not (folder / _LOCK_MARK).exists():
                continue
            lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
            finally:
                os.close(lock)
