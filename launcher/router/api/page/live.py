"""What an open page asks for again and again: the status, with only the incidents and samples that it lacks.

The answer waits for a change of state, for up to a second. So the page shows a crash that heals at once, and gets the
cause of a failure in the moment before the launcher exits.
"""

import asyncio
import hashlib
import time
from contextlib import suppress

from launcher.records import as_dict
from launcher.router.api.protocol import Json
from launcher.router.requests.errors import invalid
from launcher.router.service import InferenceService
from shard_proto.v1.inference_pb2 import Status

_LONGEST_WAIT_SECONDS = 1.0
_LAST_STATES = ("draining", "failed")  # in these, a request that waits would delay the router's exit


async def live_status(service: InferenceService, cursor: str) -> Json:
    """`cursor` is that of the last answer, or empty."""
    known_states, known_incidents, known_until = _read_cursor(cursor)
    with suppress(TimeoutError):
        async with asyncio.timeout(_LONGEST_WAIT_SECONDS):
            while _states(service) == known_states and service.view.status.state not in _LAST_STATES:
                await service.gate.next_view()

    status = Status()
    status.CopyFrom(service.health.measured_status)
    incident_count = _incident_count(service)
    new_incidents = max(0, incident_count - known_incidents)
    del status.incidents[: max(0, len(status.incidents) - new_incidents)]  # with their stacks, they are most of it
    now = time.monotonic()
    return {
        "cursor": f"{_states(service)}_{incident_count}_{now!r}",
        "time": time.time(),
        "status": as_dict(status),
        "incident_count": incident_count,
        "supervisor_is_silent": not service.health.has_supervisor,
        "samples": [
            {"age": now - sample.time, "loads": {name: load._asdict() for name, load in sample.loads.items()}}
            for sample in service.samples.since(known_until)
        ],
    }


def _read_cursor(cursor: str) -> tuple[str, int, float]:
    if not cursor:
        return "", 0, 0.0
    try:
        states, incidents, until = cursor.split("_")
        return states, int(incidents), float(until)
    except ValueError:
        raise invalid("cursor", "must be that of an earlier answer") from None


def _incident_count(service: InferenceService) -> int:
    return sum(each.count for each in service.view.incident_counts)


def _states(service: InferenceService) -> str:
    """A digest of all that should be shown without delay. Progress and memory change too often for that."""
    status = service.view.status
    states = [status.state, status.reload.state, str(_incident_count(service))]
    for parts in (status.models, status.replicas, status.workers, status.commands):
        states += [part.state for part in parts]
    return hashlib.sha256(" ".join(states).encode()).hexdigest()[:16]
