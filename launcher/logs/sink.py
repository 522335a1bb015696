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

_CAPACITY = 4000
_CAPACITY_FOR_CHATTER = 3000  # the rest is kept for warnings and errors
_CLOSE_SECONDS = 2


class _Stderr(io.StringIO):
    """Unlike sys.stderr, it has no lock that a blocked thread could hold at exit, and it never raises."""

    def isatty(self) -> bool:
        return os.isatty(2)

    def fileno(self) -> int:
        return 2

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return "utf-8"

    def write(self, text: str) -> int:
        data = text.encode(errors="backslashreplace")
        while data:
            try:
                data = data[os.write(2, data) :]
            except BlockingIOError:
                select.select([], [2], [])
            except OSError:
                break
        return len(text)


class Sink:
    def __init__(self, *, console: bool) -> None:
        self.animated = console and os.isatty(2)
        self._console = console
        self._queue: queue.SimpleQueue[dict[str, Any] | Sequence[Activity] | None] = queue.SimpleQueue()
        self._dropped = 0
        self._thread = threading.Thread(target=self._write, name="log", daemon=True)
        self._thread.start()

    def msg(self, event: dict[str, Any]) -> None:
        if self._queue.qsize() >= (_CAPACITY_FOR_CHATTER if event["level"] in ("debug", "info") else _CAPACITY):
            self._dropped += 1
            return
        if self._dropped:
            now = datetime.now(UTC).isoformat().replace("+00:00", "Z")
            notice = {"event": "log lines were dropped: stderr was not read fast enough", "count": self._dropped}
            self._queue.put(
                {"process": "launcher", "replica": None, "rank": None, **notice, "level": "warning", "timestamp": now}
            )
            self._dropped = 0
        self._queue.put(event)

    debug = info = warning = error = critical = msg

    def show(self, activities: Sequence[Activity]) -> None:
        """Replaces the progress bars below the log."""
        if self.animated and (not activities or self._queue.qsize() < 100):
            self._queue.put(activities)

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(_CLOSE_SECONDS)

    def _write(self) -> None:
        stderr = _Stderr()
        if not self._console:
            while (event := self._queue.get()) is not None:
                stderr.write(json.dumps(event, default=str) + "\n")
            return
        with Screen(stderr) as screen:
            while (item := self._queue.get()) is not None:
                try:
                    if isinstance(item, dict):
                        screen.write(item)
                    else:
                        screen.show(item)
                except Exception:  # whatever is wrong with this event, the later ones must get out
                    stderr.write(json.dumps(item, default=str) + "\n")
