"""A private folder for what one run may cache. Nothing that the server needs is kept in it."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "shardkeeper-run-"
_LOCK_MARK = "locked"  # made once the folder is locked, so that a folder just being set up is never swept


@contextmanager
def run_directory() -> Iterator[Path | None]:
    """Locked while the launcher lives, so the next start can tell which folders a killed run left behind."""
    folder = _make_folder()
    if folder is None:
        yield None
        return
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


def _make_folder() -> Path | None:
    parents = [os.environ.get("RUNTIME_DIRECTORY", ""), os.environ.get("TMPDIR", ""), "/tmp", "/dev/shm"]
    for parent in parents:
        if parent.startswith("/"):
            with suppress(OSError):
                return Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    return None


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
