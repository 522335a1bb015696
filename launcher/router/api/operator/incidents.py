"""The route for the history of incidents."""

import asyncio
import re
import time
from collections import Counter
from contextlib import suppress
from operator import attrgetter

from fastapi import APIRouter, Request, Response

from launcher.history.location import NoFolder
from launcher.history.reader import Reader, in_background
from launcher.history.store import Entry, identity_of
from launcher.records import as_dict
from launcher.router.api.protocol import HttpProtocol
from launcher.router.requests.errors import invalid
from launcher.router.service import InferenceService

_WAIT_FOR_THE_DISK = 2.0


class _StoredIncidents:
    """One thread at most reads the folder, however many clients ask and however long it hangs."""

    def __init__(self, service: InferenceService) -> None:
        self._reader = Reader(service.config.supervisor.state_dir)  # neither setting can change in a reload
        self._http_port = service.config.server.http_port
        self._entries: list[Entry] = []  # as they were last read
        self._reading: asyncio.Future[None] | None = None
        self._reading_since = 0.0

    async def get(self) -> list[Entry]:
        if self._reading is None or self._reading.done():
            try:
                self._reading = asyncio.wrap_future(in_background(self._read))
            except RuntimeError:  # there is a limit on threads
                return self._entries
            self._reading_since = time.monotonic()
        time_left = self._reading_since + _WAIT_FOR_THE_DISK - time.monotonic()
        await asyncio.wait([self._reading], timeout=max(0, time_left))
        return self._entries

    def _read(self) -> None:
        with suppress(NoFolder, OSError):  # the launcher has warned of it
            location, entries, _ = self._reader.read()
            if location.is_shared:
                entries = [entry for entry in entries if entry.http_port == self._http_port]
            self._entries = entries


def _routes(service: InferenceService) -> APIRouter:
    router = APIRouter()
    stored = _StoredIncidents(service)

    @router.get("/incidents")
    async def incidents(request: Request) -> Response:
        limit = _limit(request.query_params.get("limit"))
        entries = _with_those_of_this_run(await stored.get(), service)
        if limit is not None:
            entries = entries[max(0, len(entries) - limit) :]
        return Response(b"[%s]" % b",".join(entry.json for entry in entries), media_type="application/json")

    return router


def _limit(written: str | None) -> int | None:
    if written is None:
        return None
    if not re.fullmatch(r"[0-9]{1,18}", written):
        raise invalid("limit", "should be a whole number, such as 100")
    return int(written)


def _with_those_of_this_run(stored: list[Entry], service: InferenceService) -> list[Entry]:
    """Adds the status's incidents that are not stored yet, or cannot be."""
    unmatched = Counter(entry.identity for entry in stored)
    entries = list(stored)
    for incident in map(as_dict, service.view.status.incidents):
        identity = identity_of(incident)
        if unmatched[identity]:
            unmatched[identity] -= 1
        else:
            entries.append(Entry.of({**incident, "run": None}))
    return sorted(entries, key=attrgetter("time"))


PROTOCOL = HttpProtocol(_routes)
