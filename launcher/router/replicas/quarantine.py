"""Finds the request that crashes shards, without failing those that only ran beside it.

A request that was running during two crashes is a suspect, and must run alone. It is cleared as soon as it makes
headway. It is blamed if it crashes two shards that it had to itself, and no remedy is left that might let it pass.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

from shard_proto.v1.control_pb2 import Blame, Route

_CRASHES_TO_SUSPECT = 2
_CRASHES_ALONE_TO_BLAME = 2
_STEPS_TO_CLEAR = 2  # the first step of an attempt is its prefill, and only the second shows that decoding works too
_MAX_RECORDS = 10_000


@dataclass
class _CrashRecord:
    """What has happened since a request last made headway."""

    crashes: list[Route] = field(default_factory=list)  # the route that told of each
    crashes_alone: int = 0
    steps_since_crash: int = 0


class Quarantine:
    """Knows requests by fingerprint, so that the count goes on when a client times out and sends one again."""

    def __init__(self) -> None:
        # The oldest comes first. A request that is cleared or blamed has no record.
        self._records: OrderedDict[int, _CrashRecord] = OrderedDict()

    def is_suspect(self, fingerprint: int) -> bool:
        record = self._records.get(fingerprint)
        return record is not None and len(record.crashes) >= _CRASHES_TO_SUSPECT

    def note_crash(self, fingerprint: int, crashed: Route, *, alone: bool) -> Blame | None:
        """Returns the crashes that the request has caused, if it is now to blame."""
        record = self._records.setdefault(fingerprint, _CrashRecord())
        record.crashes.append(crashed)
        record.steps_since_crash = 0
        if alone:
            record.crashes_alone += 1
        if len(self._records) > _MAX_RECORDS:
            self._records.popitem(last=False)
        if record.crashes_alone < _CRASHES_ALONE_TO_BLAME or crashed.remedy_remains:
            return None
        del self._records[fingerprint]
        replicas = [route.replica for route in record.crashes]
        return Blame(fingerprint=fingerprint, replicas=replicas, crashes=[route.crash for route in record.crashes])

    def note_step(self, fingerprint: int, *, finished: bool) -> bool:
        """Notes a step that gave the request a token. Returns whether the request is clear."""
        record = self._records.get(fingerprint)
        if record is None:
            return True
        record.steps_since_crash += 1
        if record.steps_since_crash < _STEPS_TO_CLEAR and not finished:
            return False
        del self._records[fingerprint]
        return True
