"""Where a failure is judged: whether a restart can help, whether a request may be at fault, and which remedy to try.

The diagnosis has already named the cause. The restart policy then turns the judgement into a restart, or gives up.
A cause that is in none of the lists here is retried, and a request may be blamed for it.
"""

from typing import NamedTuple

from launcher.supervisor.incidents.detector import Finding
from launcher.supervisor.recovery.remedies import Remedies
from shard_proto.causes import Cause
from shard_proto.child import EXIT_CONFIG, EXIT_TEMPORARY
from shard_proto.progress import Phase
from shard_proto.v1.inference_pb2 import Incident, Remedy

# If one of these ends a process that has never worked, it is not restarted.
_DETERMINISTIC_CAUSES = (Cause.ILLEGAL_INSTRUCTION, Cause.SELF_TEST_FAILED)
# These never make a request a suspect.
_CAUSES_OUTSIDE_REQUESTS = (Cause.KILLED, Cause.WEIGHTS_CHANGED, Cause.VERSION_MISMATCH)
# For these, a server that has served keeps trying past supervisor.max_restarts.
_CLUSTER_OUTAGE_CAUSES = (Cause.UNPLACED, Cause.NODE_LOST, Cause.UNREACHABLE)


class Judgement(NamedTuple):
    exit_code: int = 0  # set if a restart cannot help
    remedy: Remedy | None = None  # under which the next start differs from this one
    requests_suspected: bool = False


def judge_failure(finding: Finding, incident: Incident, *, has_worked: bool) -> Judgement:
    """For any process. `has_worked` is whether the same code has run well here, which makes a crash worth a retry."""
    culprit = finding.culprit
    if incident.cause in _DETERMINISTIC_CAUSES and not has_worked and not culprit.ready:
        return Judgement(exit_code=EXIT_CONFIG)
    if culprit.failure:
        return Judgement(exit_code=culprit.failure.exit_code)
    return Judgement()


def judge_preflight_failure(finding: Finding, incident: Incident) -> Judgement:
    """A download is worth a retry. But a driver that hangs once will hang again, and so will a bug."""
    is_bug = incident.cause == Cause.EXCEPTION
    driver_hangs = incident.cause == Cause.STALLED and incident.phase == Phase.PROBING.label
    if (is_bug or driver_hangs) and not finding.stopped:
        return Judgement(exit_code=EXIT_TEMPORARY)
    return judge_failure(finding, incident, has_worked=False)


def judge_shard_failure(
    finding: Finding,
    incident: Incident,
    remedies: Remedies,
    *,
    has_worked: bool,
    had_requests: bool,
    gpu_retired: bool,
) -> Judgement:
    """Puts a remedy in force if one fits."""
    has_outside_cause = finding.stopped or gpu_retired
    requests_suspected = had_requests and not has_outside_cause and incident.cause not in _CAUSES_OUTSIDE_REQUESTS
    assignment = finding.culprit.assignment
    if assignment and not has_outside_cause:
        remedy = remedies.consider(incident, assignment)
        if remedy:
            return Judgement(remedy=remedy, requests_suspected=requests_suspected)
    exit_code = judge_failure(finding, incident, has_worked=has_worked).exit_code
    return Judgement(exit_code=exit_code, requests_suspected=requests_suspected)


def is_cluster_outage(incident: Incident) -> bool:
    """Whether a replica was lost for want of a node, and through no fault of its own."""
    return incident.cause in _CLUSTER_OUTAGE_CAUSES
