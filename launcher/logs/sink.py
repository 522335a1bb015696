"""A bounded queue between those who log and stderr, so that nobody waits for a log that is not being read."""

import io
import json
import os
import queue
import select
import threading
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from launcher.logs.console import Activity, Screen

STDERR = 2
# Every event has these fields. One that comes from a child has its own values in them.
LAUNCHER_FIELDS = {"process": "launcher", "replica": None, "rank": None}

_CAPACITY = 4000
_CAPACITY_BELOW_WARNINGS = 3000  # The rest is kept for warnings and errors.
_CAPACITY_FOR_PROGRESS_BARS = 100
_CLOSE_SECONDS = 2


class _Stderr(io.StringIO):
    """Unlike sys.stderr, it has no lock that a blocked thread could hold at exit, and it never raises."""

    def isatty(self) -> bool:
        return os.isatty(STDERR)

    def fileno(self) -> int:
        return STDERR

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return "utf-8"

    def write(self, text: str) -> int:
        data = text.encode(errors="backslashreplace")
        while data:
            try:
                written = os.write(STDERR, data)
                data = data[written:]
            except BlockingIOError:
                select.select([], [STDERR], [])
            except OSError:
                break
        return len(text)


class Sink:
    """The logger that structlog writes to. When its queue is full, it drops events and later says how many."""

    def __init__(self, *, console: bool) -> None:
        self.animated = console and os.isatty(STDERR)
        # It holds events and, only if `animated`, sets of progress bars. None ends the thread that reads it.
        self._queue: queue.SimpleQueue[dict[str, Any] | Sequence[Activity] | None] = queue.SimpleQueue()
        self._dropped = 0
        write = self._write_for_people if console else self._write_json
        self._thread = threading.Thread(target=write, name="log", daemon=True)
        self._thread.start()

    def msg(self, event: dict[str, Any]) -> None:
        capacity = _CAPACITY_BELOW_WARNINGS if event["level"] in ("debug", "info") else _CAPACITY
        if self._queue.qsize() >= capacity:
            self._dropped += 1
            return
        if self._dropped:
            self._queue.put(_notice_of_dropped_lines(self._dropped))
            self._dropped = 0
        self._queue.put(event)

    debug = info = warning = error = critical = msg

    def show(self, activities: Sequence[Activity]) -> None:
        """Replaces the progress bars below the log. An update may be skipped, but their removal never is."""
        if not self.animated:
            return
        if not activities or self._queue.qsize() < _CAPACITY_FOR_PROGRESS_BARS:
            self._queue.put(activities)

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(_CLOSE_SECONDS)

    def _write_json(self) -> None:
        stderr = _Stderr()
        for event in iter(self._queue.get, None):
            stderr.write(_json_line(event))

    def _write_for_people(self) -> None:
        stderr = _Stderr()
        with Screen(stderr) as screen:
            for item in iter(self._queue.get, None):
                try:
                    if isinstance(item, dict):
                        screen.write(item)
                    else:
                        screen.show(item)
                except Exception:  # Whatever is wrong with this event, the later ones must get out.
                    stderr.write(_json_line(item))


def _json_line(item: object) -> str:
    return json.dumps(item, default=str) + "\n"


def _notice_of_dropped_lines(count: int) -> dict[str, Any]:
    return {
        **LAUNCHER_FIELDS,
        "event": "log lines were dropped: stderr was not read fast enough",
        "count": count,
        "level": "warning",
        "timestamp": datetime.now(UTC).isoformat().replace("+00:00", "Z"),
    }
