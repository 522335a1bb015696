"""A launcher keeps a locked file, its mark, for as long as it runs. A mark without a lock tells of an unclean exit."""

import os
import secrets
import socket
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from launcher.errors import StartError
from launcher.history import files, format
from launcher.history.format import Damaged, Json, Run, TooNew
from launcher.records import as_dict
from shard_proto import VERSION
from shard_proto.causes import Cause
from shard_proto.v1.inference_pb2 import Incident

# These causes are the launcher's own. They are not in `Cause`, since no status or metric is left to show them.
UNCLEAN_EXIT = "unclean_exit"
GAVE_UP = "gave_up"

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_MOST_MODELS = 16
_LONGEST_NAME = 200
_ADVICE_AFTER_A_KILL = (
    "Look for a kill for memory (dmesg; OOMKilled in Docker and Kubernetes), for systemd's watchdog, and for a stop "
    "whose grace period is shorter than supervisor.drain_timeout."
)
_ADVICE_AFTER_A_REBOOT = "Look for a loss of power or a kernel panic (journalctl --boot=-1)."


def this_run(http_port: int | None, models: Sequence[str]) -> Run:
    return Run(
        id=secrets.token_hex(6),
        started=_timestamp(time.time()),
        version=VERSION,
        host=socket.gethostname(),
        boot_id=_boot_id(),
        pid=os.getpid(),
        http_port=http_port,
        models=[name[:_LONGEST_NAME] for name in models[:_MOST_MODELS]],
    )


class Mark:
    """Of this run. The file's modification time says when the run was last alive, and needs no room on a full disk."""

    def __init__(self, folder: Path, run: Run) -> None:
        self._path = folder / f"run-{run.id}.json"
        self._run = run
        self._lock: tuple[socket.socket, ...] = ()  # see `write_whole`

    def renew(self) -> bool:
        """Makes the mark, or says that the run still lives. Returns whether an earlier mark had disappeared."""
        now = time.time()  # the file system's own clock may lag, and put the exit before the run's last incident
        with suppress(FileNotFoundError):
            os.utime(self._path, (now, now))
            return False
        had_one = bool(self._lock)
        self._unlock()
        self._lock = socket.socketpair()
        try:
            files.write_whole(self._path, format.encode(self._run), self._lock[0])
        except OSError:
            self._unlock()
            raise
        return had_one

    def remove(self) -> None:
        if self._lock:
            self._path.unlink(missing_ok=True)
            files.sync_folder(self._path.parent)
            self._unlock()

    def _unlock(self) -> None:
        for end in self._lock:
            end.close()
        self._lock = ()


class UncleanExit(NamedTuple):
    mark: Path
    run: Run
    incident: Json


def unclean_exits(folder: Path) -> list[UncleanExit]:
    """Those whose marks are still there, oldest first."""
    found = []
    for mark in folder.glob("run-*.json"):
        if files.is_abandoned(mark):
            with suppress(OSError, Damaged, TooNew):
                run = format.decode_run(files.read(mark))
                found.append(UncleanExit(mark, run, _unclean_exit(run, _timestamp(mark.stat().st_mtime))))
    return sorted(found, key=lambda each: each.incident["time"])


def last_incident(error: BaseException) -> Json:
    """Says why this launcher is about to exit."""
    common = {"time": _timestamp(time.time()), "pid": os.getpid()}
    if isinstance(error, StartError):
        return _incident(
            cause=GAVE_UP,
            summary=f"the launcher gave up: {_encodable(str(error))}",
            exit_code=error.exit_code,
            action=f"exited with code {error.exit_code}",
            **common,
        )
    return _incident(
        cause=Cause.EXCEPTION,
        summary=f"the launcher failed: {type(error).__name__}: {_encodable(str(error))}",
        stack=_encodable("".join(traceback.format_exception(error))),
        advice=Cause.EXCEPTION.advice,
        action="exited",
        **common,
    )


def _unclean_exit(run: Run, last_alive: str) -> Json:
    boot_id = _boot_id()
    advice = _ADVICE_AFTER_A_REBOOT
    if not boot_id or not run.boot_id:
        machine = "it is not known whether the machine has rebooted since"
        advice = f"{_ADVICE_AFTER_A_KILL} {_ADVICE_AFTER_A_REBOOT}"
    elif run.boot_id == boot_id:
        machine = "the machine has not rebooted since"
        advice = _ADVICE_AFTER_A_KILL
    elif run.host == socket.gethostname():
        machine = "the machine has rebooted since"
    else:
        machine = "it ran on another machine, or this one has rebooted since"
    return _incident(
        time=last_alive,
        cause=UNCLEAN_EXIT,
        summary=f"the launcher ended uncleanly: it was last known to be alive at {last_alive}, and {machine}",
        pid=run.pid if 0 < run.pid < 2**32 else None,
        evidence=[_encodable(f"it had run on {run.host} since {run.started}, as version {run.version}")],
        advice=advice,
    )


def _incident(**fields: Any) -> Json:
    return as_dict(Incident(process="launcher", **fields))


def _encodable(text: str) -> str:
    """A path may hold lone surrogates, which protobuf refuses."""
    return text.encode(errors="backslashreplace").decode()


def _boot_id() -> str:
    try:
        return _BOOT_ID.read_text().strip()
    except OSError:
        return ""


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
