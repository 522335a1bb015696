"""Reads the history, and changes nothing in it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from operator import attrgetter
from typing import NamedTuple, TypeVar

from launcher.history import runs
from launcher.history.location import Location, locate
from launcher.history.store import Entry, Store

T = TypeVar("T")


class History(NamedTuple):
    location: Location
    entries: list[Entry]  # oldest first
    remarks: list[str]  # about files that were skipped


class Reader:
    """It reads each file only once. Only one thread may use it at a time."""

    def __init__(self, state_dir: str | None) -> None:
        self._state_dir = state_dir
        self._store: Store | None = None

    def read(self) -> History:
        """Raises NoFolder or OSError, and may hang."""
        location = locate(self._state_dir)
        self._store = self._store or Store(location.folder)
        # An unclean exit shows before any start has stored it. Marks are read first, since a start removes them last.
        exits = runs.unclean_exits(location.folder)
        unstored = [Entry.of({**each.incident, "run": each.run.model_dump()}) for each in exits]
        self._store.refresh()
        entries = _with_each_exit_once([*self._store.entries, *unstored])
        return History(location, sorted(entries, key=attrgetter("time")), self._store.remarks)


def in_background(work: Callable[[], T]) -> Future[T]:
    """For work that may hang. An executor's threads would be waited for when the process exits."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="history", daemon=True).start()
    return future


def _with_each_exit_once(entries: list[Entry]) -> list[Entry]:
    """Two launchers that start together may both have stored one."""
    ended = set()
    kept = []
    for entry in entries:
        if entry.cause == runs.UNCLEAN_EXIT:
            if entry.run in ended:
                continue
            ended.add(entry.run)
        kept.append(entry)
    return kept
