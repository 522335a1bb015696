"""Reads the history, and changes nothing in it."""

from operator import attrgetter

from launcher.history import runs
from launcher.history.store import Entry, Store


def read_history(store: Store) -> list[Entry]:
    """Oldest first. An unclean exit is there even before a start has stored it."""
    exits = runs.unclean_exits(store.folder)  # first, since a start removes a mark only after it has stored the exit
    store.refresh()
    unstored = [Entry.of({**each.incident, "run": each.run.model_dump()}) for each in exits]
    return sorted(_with_each_exit_once([*store.entries, *unstored]), key=attrgetter("time"))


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
