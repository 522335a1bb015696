"""The record of incidents. Each one passes through here once, on its way to the log, the status and the metrics."""

from collections import Counter, deque

import structlog

from launcher.records import as_dict
from launcher.supervisor.incidents.causes import ADVICE
from shard_proto.v1.inference_pb2 import Incident

_KEPT = 50


class Ledger:
    def __init__(self) -> None:
        self.latest: deque[Incident] = deque(maxlen=_KEPT)
        # By cause and process. A series that starts at 0 shows its first incident as an increase.
        self.counts = Counter(
            {(cause, process): 0 for cause in ADVICE for process in ("shard", "router", "worker", "placer")}
        )

    def record(self, incident: Incident) -> None:
        self.latest.append(incident)
        self.counts[incident.cause, incident.process] += 1
        structlog.get_logger().error("incident", **as_dict(incident))
