"""The record of incidents. Each one passes through here once, on its way to the log, the status and the disk."""

import os
from collections import Counter, deque
from contextlib import closing, suppress
from operator import attrgetter

import structlog

from launcher.history.recorder import Recorder
from launcher.history.store import Entry
from launcher.records import as_dict
from launcher.supervisor.processes.memory_file import MemoryFile
from shard_proto.v1.inference_pb2 import Incident

_INCIDENTS_KEPT = 50


class IncidentHistory:
    def __init__(self, recorder: Recorder | None) -> None:
        """Only a server has a recorder. A cluster's node leaves its incidents to the head."""
        self.latest: deque[Incident] = deque(maxlen=_INCIDENTS_KEPT)  # oldest first
        self.counts: Counter[tuple[str, str, str]] = Counter()  # by cause, process and model
        self._recorder = recorder
        self._latest_entries: deque[Entry] = deque(maxlen=_INCIDENTS_KEPT)
        self._file = MemoryFile.create("history", b"[]") if recorder else None
        self._published: list[Entry] | None = None  # the stored entries that `_file` has; None if it is out of date

    @property
    def path(self) -> str:
        """Of the router's copy of this and earlier runs' incidents: a JSON array, with a newline before each."""
        return self._file.path if self._file else ""

    def record(self, incident: Incident) -> None:
        self.latest.append(incident)
        self.counts[incident.cause, incident.process, incident.model] += 1
        fields = as_dict(incident)
        if self._recorder:
            self._recorder.add(fields)
            self._latest_entries.append(Entry.of({**fields, "run": self._recorder.run.model_dump()}))
            self._published = None
            self._publish(self._recorder.stored)  # now, so that whoever sees it in the status finds it there too
        structlog.get_logger().error("incident", **fields)

    def observe(self, now: float) -> None:
        if self._recorder:
            self._recorder.observe(now)
            self._publish(self._recorder.stored)

    def _publish(self, stored: list[Entry]) -> None:
        """A new file takes the old one's descriptor, so a router that is reading sees all of one or of the other."""
        if stored is self._published or not self._file:
            return
        items = b",".join(b"\n" + entry.json for entry in self._with_the_unstored(stored))
        with suppress(OSError), closing(MemoryFile.create("history", b"[%s]" % items)) as new:  # or at the next turn
            os.dup2(new.descriptor, self._file.descriptor, inheritable=False)
            self._published = stored

    def _with_the_unstored(self, stored: list[Entry]) -> list[Entry]:
        unmatched = Counter(entry.identity for entry in stored)
        entries = list(stored)
        for entry in self._latest_entries:
            if unmatched[entry.identity]:
                unmatched[entry.identity] -= 1
            else:
                entries.append(entry)
        return sorted(entries, key=attrgetter("time"))
