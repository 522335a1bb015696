"""The stored incidents. Each has a file of its own that never changes, so any number of launchers can add to them."""

import os
import re
from collections import Counter, defaultdict, deque
from pathlib import Path
from typing import NamedTuple

from launcher.history import files, format
from launcher.history.format import Damaged, Json, Run, TooNew
from launcher.history.runs import UNCLEAN_EXIT

MAX_INCIDENTS = 1000
MAX_BYTES = 8 << 20

_NAME = re.compile(r"(\d+)-\w+\.json")  # its place in the order, and its writer
_IDENTIFYING_FIELDS = ("time", "cause", "process", "pid", "replica", "rank", "worker")
_BLOCK_BYTES = 4096
_NAMES_SHOWN = 3
_DAMAGED = "damaged"
_TOO_NEW = "written by a newer version of shardkeeper"


class Entry(NamedTuple):
    """An incident as JSON text, with the little that one must know of it in order to sort and to choose."""

    time: str
    cause: str
    identity: tuple[object, ...]  # the same for a shortened copy
    run: str
    http_port: int | None
    json: bytes

    @classmethod
    def of(cls, incident: Json) -> "Entry":
        """`incident` is as `decode_incident` gives it."""
        run = incident["run"]
        identity = (run["id"], *(incident[field] for field in _IDENTIFYING_FIELDS))
        return cls(incident["time"], incident["cause"], identity, run["id"], run["http_port"], format.to_json(incident))

    def is_unclean_exit_of(self, run: Run) -> bool:
        return self.cause == UNCLEAN_EXIT and self.run == run.id


class _File(NamedTuple):
    number: int
    size: int  # on the disk; 0 for one that is not ours to count or to remove
    entry: Entry | None = None
    problem: str = ""


class Store:
    """It remembers the files that it has read. Only one thread may use it at a time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[str, _File] = {}  # by name, oldest first

    @property
    def entries(self) -> list[Entry]:
        """As of the last `refresh`, in the order in which they were stored."""
        return [file.entry for file in self._files.values() if file.entry]

    @property
    def remarks(self) -> list[str]:
        """A sentence for each kind of file that `refresh` could not use."""
        names = defaultdict(list)
        for name, file in self._files.items():
            if file.problem:
                names[file.problem].append(name)
        return [f"skipped in {self.folder} ({problem}): {_some(each)}" for problem, each in names.items()]

    def refresh(self) -> None:
        try:
            names = os.listdir(self.folder)
        except FileNotFoundError:
            names = []
        numbered = sorted((int(match[1]), match[0]) for match in map(_NAME.fullmatch, names) if match)
        found = {name: self._read(name, number) for number, name in numbered}
        self._files = {name: file for name, file in found.items() if file}

    def add(self, writer: str, run: Run, incident: Json) -> None:
        """`writer` is the id of the run that calls. Two may take one number at once, but never one name."""
        data = format.encode(run, incident)
        self.refresh()
        # Not the time, or a clock that was set back would make the newest incident the first to go.
        number = 1 + max((file.number for file in self._files.values()), default=0)
        self._make_room(_on_disk(len(data)))
        files.write_whole(self.folder / f"{number:08}-{writer}.json", data)

    def _read(self, name: str, number: int) -> _File | None:
        known = self._files.get(name)
        if known and (known.entry or known.problem == _TOO_NEW):
            return known
        try:
            data = files.read(self.folder / name)
            return _File(number, _on_disk(len(data)), Entry.of(format.decode_incident(data)))
        except FileNotFoundError:  # another launcher has just made room
            return None
        except OSError as error:
            return _File(number, 0, problem=str(error.strerror))
        except TooNew:
            return _File(number, 0, problem=_TOO_NEW)
        except Damaged:
            return _File(number, _on_disk(len(data)), problem=_DAMAGED)

    def _make_room(self, size: int) -> None:
        """The server with the most loses its oldest, so that a crash loop does not erase a neighbour's history."""
        ours = {name: file for name, file in self._files.items() if file.size}
        names: dict[int | None, deque[str]] = defaultdict(deque)  # by port, as `sizes`
        sizes: Counter[int | None] = Counter()
        for name, file in ours.items():
            port = file.entry.http_port if file.entry else None
            names[port].append(name)
            sizes[port] += file.size
        while len(ours) >= MAX_INCIDENTS or sizes.total() + size > MAX_BYTES:
            ((port, _),) = sizes.most_common(1)
            oldest = names[port].popleft()
            sizes[port] -= ours.pop(oldest).size
            (self.folder / oldest).unlink(missing_ok=True)


def _on_disk(size: int) -> int:
    blocks = max(1, -(-size // _BLOCK_BYTES))
    return blocks * _BLOCK_BYTES


def _some(names: list[str]) -> str:
    text = ", ".join(names[:_NAMES_SHOWN])
    if len(names) > _NAMES_SHOWN:
        text += f" and {len(names) - _NAMES_SHOWN} more"
    return text
