"""Works out, from the journal and the kernel's counts, where the last router left a connection."""

import pickle
from dataclasses import dataclass, field
from typing import NamedTuple

from launcher.router.answers.record import Begun
from launcher.router.api.http.journal import LANDING_BYTES, Journal, Kind, Slot
from launcher.router.api.http.recorder import LAST_WRITE, RECEIVED, UNREPEATABLE, Recorder
from launcher.router.api.http.tcp import Counts

_CRASHES_TO_GIVE_UP = 3  # of routers, in a row and with no token between them


class Resumption(NamedTuple):
    recorder: Recorder
    request: bytes = b""  # to be fed to the parser again
    already_written: int = 0  # so many bytes of its response must not be sent again
    unsent: bytes = b""  # in place of a request: the end of a response
    closes: bool = False  # after `unsent`


class Loss(NamedTuple):
    reason: str | None  # None if no request is lost with the connection
    request_id: str | None = None


@dataclass
class _Entries:
    request: bytearray = field(default_factory=bytearray)
    read: int | None = None  # up to the end of `request`
    written_before: int | None = None  # the response
    begun: Begun | None = None
    batches: list[bytes] = field(default_factory=list)
    unrepeatable_from: int | None = None  # in the bytes written
    last_write: bytes | None = None
    takeovers: int = 0
    crashes: int = 0
    given_up: Loss | None = None


def take_over(journal: Journal, slot: Slot, counts: Counts, *, after_crash: bool) -> Resumption | Loss:
    """It must be called for every connection before any is read, since it may need what is in the landing."""
    entries = _read(slot)
    recorder = Recorder(journal, slot, counts.read, counts.written)
    if entries.given_up:
        return entries.given_up
    if entries.last_write is not None:
        written_before, closes = LAST_WRITE.unpack_from(entries.last_write)
        if counts.written < written_before:
            return _loss(entries, "the kernel does not tell how much of the response was sent")
        unsent = entries.last_write[LAST_WRITE.size + counts.written - written_before :]
        if unsent or closes:
            return Resumption(recorder, unsent=unsent, closes=closes or counts.read != entries.read)
        recorder.start_afresh()
        entries = _Entries()
    if entries.unrepeatable_from is not None and counts.written > entries.unrepeatable_from:
        return _loss(entries, "a worker's answer had begun, and cannot be resumed")

    owner, read_before = journal.landing_owner
    landed = counts.read - max(read_before, entries.read or 0)
    if owner == slot.number and 0 < landed <= LANDING_BYTES:
        recorder.read -= landed
        entries.request += recorder.add_received(landed)
        entries.read = counts.read
    if not entries.request:
        return Resumption(recorder)

    if entries.read != counts.read:
        return _loss(entries, "the journal lacks a part of the request")
    if entries.crashes + after_crash >= _CRASHES_TO_GIVE_UP:
        return _loss(entries, f"{_CRASHES_TO_GIVE_UP} routers in a row have crashed before it got another token")
    recorder.add_takeover(after_crash=after_crash)
    recorder.takeovers = entries.takeovers + 1
    recorder.may_be_harmful = after_crash
    recorder.begun = entries.begun
    recorder.batches = entries.batches
    recorder.size = sum(map(len, entries.batches))
    if entries.written_before is not None:
        recorder.written = entries.written_before
    return Resumption(recorder, bytes(entries.request), already_written=counts.written - recorder.written)


def _read(slot: Slot) -> _Entries:
    entries = _Entries()
    for kind, payload in slot.read():
        match kind:
            case Kind.RECEIVED:
                entries.read, written = RECEIVED.unpack_from(payload)
                entries.request += payload[RECEIVED.size :]
                if entries.written_before is None:
                    entries.written_before = written
            case Kind.BEGUN:
                entries.begun = pickle.loads(payload)
            case Kind.BATCH:
                entries.batches.append(payload)
                if payload:
                    entries.crashes = 0
            case Kind.UNREPEATABLE:
                (entries.unrepeatable_from,) = UNREPEATABLE.unpack(payload)
            case Kind.LAST_WRITE:
                entries.last_write = payload
            case Kind.TAKEOVER:
                entries.unrepeatable_from = None  # none of that answer had left
                entries.takeovers += 1
                entries.crashes += payload[0]
            case Kind.GIVEN_UP:
                has_request = payload[0]
                reason = "its client pipelines requests, or the journal had no room"
                entries.given_up = _loss(entries, reason) if has_request else Loss(None)
    return entries


def _loss(entries: _Entries, reason: str) -> Loss:
    return Loss(reason, entries.begun.call.id if entries.begun else None)
