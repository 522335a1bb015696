"""The next step in replacing one model's replicas: a pure function from a snapshot to a decision.

New replicas start beside the old ones where there is room. Where there is none, old ones make way for one new replica
at a time, and their requests move to the others. The last old replica first finishes its requests, while new ones wait.
"""

from collections.abc import Sequence
from typing import NamedTuple


class OldReplica(NamedTuple):
    ready: bool = True
    waits_for_room: bool = False  # in a cluster that has no node for it


class NewReplica(NamedTuple):
    suspended: bool = True  # each is suspended until it has room, and is never suspended again
    ready: bool = False
    waits_for_room: bool = False
    blockers: Sequence[int] = ()  # the old replicas that occupy room which it needs
    error: str | None = None  # why it gave up
    last_incident: str | None = None


class Snapshot(NamedTuple):
    """Replicas are named by their positions in `old` and `new`."""

    old: Sequence[OldReplica]
    new: Sequence[NewReplica]
    workers_settled: bool = True
    router_has_new_plan: bool = True
    router_error: str | None = None  # why it cannot load the new plan
    has_stopped_old: bool = False  # whether this reload has decided on `StopOld` before
    intake_paused: bool = False
    old_has_requests: bool = True  # or may still get some


class Wait:
    """Nothing can be done yet."""


class Fail(NamedTuple):
    """Give up the new generation, and go back to the old one."""

    reason: str


class StopUnplaced(NamedTuple):
    """Stop these old replicas, which only wait for room."""

    old: Sequence[int]


class StartNew(NamedTuple):
    """Let these new replicas start."""

    new: Sequence[int]


class PauseIntake:
    """Have new requests wait, so that the old generation runs out of work."""


class StopOld(NamedTuple):
    """Stop these old replicas, to give their room to a new one."""

    old: Sequence[int]


class Switch:
    """Send new requests to the new generation."""


Decision = Wait | Fail | StopUnplaced | StartNew | PauseIntake | StopOld | Switch


def decide(snapshot: Snapshot) -> Decision:
    old = snapshot.old
    new = snapshot.new

    if snapshot.router_error is not None:
        return Fail(snapshot.router_error)

    # One new replica that gives up fails the whole reload.
    for replica in new:
        if replica.error is not None:
            return Fail(replica.error)

    # An old replica that waits for room would take the room that another makes.
    unplaced = [index for index, replica in enumerate(old) if replica.waits_for_room]
    if unplaced:
        return StopUnplaced(unplaced)

    # Whatever has room starts.
    startable = [index for index, replica in enumerate(new) if replica.suspended and not replica.blockers]
    if startable:
        return StartNew(startable)

    # Nothing more is taken from the old generation until all that has started could serve.
    started = [replica for replica in new if not replica.suspended and not replica.waits_for_room]
    all_started_are_ready = all(replica.ready for replica in started)
    if not (all_started_are_ready and snapshot.router_has_new_plan and snapshot.workers_settled):
        return Wait()

    # If stopping an old replica did not get a single new replica placed, no other old one must go.
    if snapshot.has_stopped_old and not started:
        for replica in new:
            if replica.last_incident is not None:
                return Fail(replica.last_incident)
        return Wait()

    suspended = [replica for replica in new if replica.suspended]
    next_to_go = suspended[0].blockers if suspended else ()
    others_would_serve = any(replica.ready for index, replica in enumerate(old) if index not in next_to_go)

    # The new generation takes over once it has half of its replicas, or all that it can get without a pause.
    has_half = 2 * len(started) >= len(new)
    can_grow_without_a_pause = bool(suspended) and others_would_serve
    if started and (has_half or not can_grow_without_a_pause):
        return Switch()

    # The last old replicas that serve must finish their requests before they go, since those cannot move.
    is_drained = snapshot.intake_paused and not snapshot.old_has_requests
    if not others_would_serve and not is_drained:
        return PauseIntake()

    return StopOld(next_to_go) if next_to_go else Wait()
