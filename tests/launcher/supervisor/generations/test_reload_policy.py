"""The steps of a reload that only a cluster with too few nodes leads to."""

import pytest

from launcher.supervisor.generations.reload_policy import (
    Fail,
    NewReplica,
    OldReplica,
    Snapshot,
    StopOld,
    StopUnplaced,
    Switch,
    Wait,
    decide,
)

SERVING = OldReplica()
MADE_WAY = OldReplica(ready=False)
READY = NewReplica(suspended=False, ready=True)
UNPLACED = NewReplica(suspended=False, waits_for_room=True)
BLOCKED = NewReplica(blockers=[1])


def test_an_old_replica_that_waits_for_a_node_is_stopped_before_any_new_one_starts():
    decision = decide(Snapshot(old=[SERVING, OldReplica(ready=False, waits_for_room=True)], new=[NewReplica()]))
    assert isinstance(decision, StopUnplaced)
    assert decision.old == [1]


def test_a_new_replica_without_a_node_does_not_hold_up_the_switch():
    assert isinstance(decide(Snapshot(old=[SERVING], new=[READY, UNPLACED])), Switch)


@pytest.mark.parametrize(("last_incident", "expected"), [(None, Wait), ("no node had room", Fail)])
def test_if_making_way_placed_nothing_no_second_old_replica_goes(last_incident, expected):
    new = [UNPLACED._replace(last_incident=last_incident), BLOCKED]
    snapshot = Snapshot(old=[MADE_WAY, SERVING, SERVING], new=new, has_stopped_old=True)
    assert isinstance(decide(snapshot), expected)
    assert isinstance(decide(snapshot._replace(has_stopped_old=False)), StopOld)
