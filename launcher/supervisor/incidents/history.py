"""The record of incidents. Each one passes through here once, on its way to the log, the status and the disk."""

from collections import Counter, deque

import structlog

from launcher.history.recorder import Recorder
from launcher.records import as_dict
from shard_proto.v1.inference_pb2 import Incident

_INCIDENTS_KEPT = 50


class IncidentHistory:
    def __init__(self, recorder: Recorder | None) -> None:
        self._recorder = recorder
        self.latest: deque[Incident] = deque(maxlen=_INCIDENTS_KEPT)  # oldest first
        self.counts: Counter[tuple[str, str, str]] = Counter()  # by cause, process and model

    def record(self, incident: Incident) -> None:
        self.latest.append(incident)
        self.counts[incident.cause, incident.process, incident.model] += 1
        fields = as_dict(incident)
        if self._recorder:
            self._recorder.add(fields)
        structlog.get_logger().error("incident", **fields)

    def observe(self, now: float) -> None:
        if self._recorder:
            self._recorder.observe(now)
