"""The record of incidents. Each one passes through here once, on its way to the log, the status and the metrics."""

from collections import Counter, deque

import structlog

from launcher.records import as_dict
from shard_proto.causes import Cause
from shard_proto.v1.inference_pb2 import Incident

_INCIDENTS_KEPT = 50
_ROLES_COUNTED_FROM_ZERO = ("shard", "router", "helper", "worker", "placer")


class IncidentHistory:
    def __init__(self) -> None:
        self.latest: deque[Incident] = deque(maxlen=_INCIDENTS_KEPT)  # oldest first
        # By cause and process. A metric's series that starts at 0 shows its first incident as an increase.
        self.counts: Counter[tuple[str, str]] = Counter()
        for cause in Cause:
            for role in _ROLES_COUNTED_FROM_ZERO:
                self.counts[cause.value, role] = 0

    def record(self, incident: Incident) -> None:
        self.latest.append(incident)
        self.counts[incident.cause, incident.process] += 1
        structlog.get_logger().error("incident", **as_dict(incident))
