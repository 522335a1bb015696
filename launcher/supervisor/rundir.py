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
_LONGEST_PARENT = 55  # a Unix socket's path holds 107 bytes


@contextmanager
def run_directory() -> Iterator[Path]:
    """Locked while the launcher lives, so the next start can tell which folders a killed run left behind."""
    places = [os.environ.get(name, "") for name in ("RUNTIME_DIRECTORY", "TMPDIR")] + ["/tmp", "/dev/shm"]
    for place in places:
        if place.startswith("/") and len(os.fsencode(place)) <= _LONGEST_PARENT:
            with suppress(OSError):
                path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=place))
                break
    else:
        raise StartError(
            "no folder for sockets: /tmp and /dev/shm are not writable; set TMPDIR to a short path that is"
        )
    lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with suppress(OSError):  # without locks, nothing is ever swept
            fcntl.flock(lock, fcntl.LOCK_EX)
            (path / "locked").touch()
        _sweep(path.parent)
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)
        os.close(lock)


def _sweep(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if folder.lstat().st_uid != os.getuid() or not (folder / "locked").exists():
                continue
            lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
            finally:
                os.close(lock)
