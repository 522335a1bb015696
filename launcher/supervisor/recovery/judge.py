"""Who is at fault for a failure: a request, a back end, a card or nobody. One pure function decides, for any process.

The diagnosis has already named the cause. The restart policy then turns the verdict into a restart, or gives up.
A cause that is in none of the lists here is retried, and a request may be suspected of it.

Some evidence comes late: that one request goes on crashing shards when it runs alone, whatever remedy is tried. Its
crashes are then judged again, and whatever was held against a back end for them falls away.
"""

from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import NamedTuple

from launcher.supervisor.recovery.ladders import Rung, best_choice, suspect_rung
from shard_proto.causes import Cause
from shard_proto.child import EXIT_CONFIG, EXIT_TEMPORARY
from shard_proto.progress import Phase
from shard_proto.v1.control_pb2 import Assignment
from shard_proto.v1.inference_pb2 import Incident, Remedy

# One crash of a choice that has been serving may be chance. It takes a second within so many seconds to rule it out.
CRASHES_COUNT_FOR = 600.0

# If one of these ends a process that has never worked, it is not restarted.
_DETERMINISTIC_CAUSES = (Cause.ILLEGAL_INSTRUCTION, Cause.SELF_TEST_FAILED)
# These never make a request a suspect.
_CAUSES_OUTSIDE_REQUESTS = (
    Cause.KILLED,
    Cause.WEIGHTS_CHANGED,
    Cause.VERSION_MISMATCH,
    Cause.UNREACHABLE,
    Cause.GRAPH_FAILED,
)
# For these, a server that has served keeps trying past supervisor.max_restarts.
_CLUSTER_OUTAGE_CAUSES = (Cause.UNPLACED, Cause.NODE_LOST, Cause.UNREACHABLE)


class Culprit(Enum):
    NOBODY = auto()
    REQUEST = auto()
    BACKEND = auto()  # or another choice that has a ladder
    CARD = auto()


class Evidence(NamedTuple):
    """All that is known about one failure."""

    incident: Incident
    time: float = 0.0
    reported_exit_code: int = 0  # set if the process said that a restart cannot help
    was_stopped: bool = False  # by SIGSTOP or a debugger
    has_worked: bool = False  # whether the same code has run well here, which makes a crash worth a retry
    had_requests: bool = False
    # Of a shard:
    assignment: Assignment | None = None
    card_is_retired: bool = False
    operators_variables: Collection[str] = ()  # the names in the launcher's environment, which no remedy overrides
    reproduced_by_request: bool = False


class Verdict(NamedTuple):
    culprit: Culprit = Culprit.NOBODY
    exit_code: int = 0  # set if a restart cannot help
    requests_suspected: bool = False  # the router should find out whether a request does this again
    rung: Rung | None = None  # the choice against which this failure counts
    remedy: Remedy | None = None  # set if that choice is ruled out, so that the next start differs


class Precedent(NamedTuple):
    evidence: Evidence
    verdict: Verdict


def judge(evidence: Evidence, precedents: Sequence[Precedent] = ()) -> Verdict:
    """`precedents` are the earlier failures, under the same config, that count against a choice."""
    incident = evidence.incident
    if evidence.reproduced_by_request:
        return Verdict(Culprit.REQUEST)
    if evidence.card_is_retired:
        return Verdict(Culprit.CARD, _exit_code(evidence))
    if evidence.was_stopped:
        return Verdict(Culprit.NOBODY, _exit_code(evidence))

    requests_suspected = evidence.had_requests and incident.cause not in _CAUSES_OUTSIDE_REQUESTS
    rung = suspect_rung(incident, evidence.assignment, evidence.operators_variables) if evidence.assignment else None
    if rung is None or not _is_proved_bad(rung, evidence, precedents):
        return Verdict(Culprit.NOBODY, _exit_code(evidence), requests_suspected, rung)

    value = best_choice(rung.setting, rung.ladder, {rung.key, *ruled_out(precedents)})
    reason = f"{incident.cause} with {rung.setting} = {rung.choice} in phase {incident.phase}"
    return Verdict(
        Culprit.BACKEND, 0, requests_suspected, rung, Remedy(setting=rung.setting, value=value, reason=reason)
    )


def ruled_out(precedents: Sequence[Precedent]) -> set[tuple[str, str]]:
    """By setting and choice."""
    return {verdict.rung.key for _, verdict in precedents if verdict.rung and verdict.remedy}


def is_cluster_outage(incident: Incident) -> bool:
    """Whether a replica was lost for want of a node, and through no fault of its own."""
    return incident.cause in _CLUSTER_OUTAGE_CAUSES


def _is_proved_bad(rung: Rung, evidence: Evidence, precedents: Sequence[Precedent]) -> bool:
    if rung.one_crash_is_proof or evidence.incident.phase != Phase.SERVING.label or rung.key in ruled_out(precedents):
        return True
    recent = [verdict for earlier, verdict in precedents if evidence.time - earlier.time < CRASHES_COUNT_FOR]
    return any(verdict.rung and verdict.rung.key == rung.key for verdict in recent)


def _exit_code(evidence: Evidence) -> int:
    incident = evidence.incident
    if incident.process == "preflight" and not evidence.was_stopped:
        # A download is worth a retry. But a driver that hangs once will hang again, and so will a bug.
        driver_hangs = incident.cause == Cause.STALLED and incident.phase == Phase.PROBING.label
        if driver_hangs or incident.cause == Cause.EXCEPTION:
            return EXIT_TEMPORARY
    if incident.cause in _DETERMINISTIC_CAUSES and not evidence.has_worked:
        return EXIT_CONFIG
    return evidence.reported_exit_code
