"""The judge by itself: the same failure has a different culprit with different evidence."""

import pytest

from launcher.supervisor.recovery.judge import Culprit, Evidence, Precedent, judge
from shard_proto.v1.control_pb2 import Assignment, Plan
from shard_proto.v1.inference_pb2 import Incident

CRASH = Evidence(
    Incident(cause="segfault", phase="serving", process="shard", stack="shard_kernels/flash.py"),
    has_worked=True,
    had_requests=True,
    assignment=Assignment(plan=Plan(replicas=[{"backends": ["flash", "sdpa"]}]), backend="flash"),
)
EARLIER = [Precedent(CRASH, judge(CRASH))]


@pytest.mark.parametrize(
    ("more", "precedents", "culprit", "requests_suspected"),
    [
        ({}, [], Culprit.NOBODY, True),
        ({}, EARLIER, Culprit.BACKEND, True),
        ({"time": 601}, EARLIER, Culprit.NOBODY, True),
        ({"reproduced_by_request": True}, EARLIER, Culprit.REQUEST, False),
        ({"card_is_retired": True}, EARLIER, Culprit.CARD, False),
        ({"was_stopped": True}, EARLIER, Culprit.NOBODY, False),
    ],
)
def test_only_a_back_ends_fault_brings_a_remedy(more, precedents, culprit, requests_suspected):
    verdict = judge(CRASH._replace(**more), precedents)
    assert (verdict.culprit, verdict.requests_suspected) == (culprit, requests_suspected)
    assert (verdict.remedy is not None) == (culprit is Culprit.BACKEND)
