"""When to start again and when to give up: a pure function of state, event and time."""

from dataclasses import dataclass, replace
from typing import Literal

from shard_proto.child import EXIT_TEMPORARY

HEALTHY_AFTER = 60.0  # a unit that was ready for so long begins its count of failures anew
FIRST_DELAY = 0.25
LONGEST_DELAY = 30.0
CRASHES_TO_BLAME = 4  # the router needs two to suspect a request, and two more to be sure
_MOST_DOUBLINGS = 32  # far past LONGEST_DELAY, and far from overflowing a float


@dataclass(frozen=True)
class State:
    stage: Literal["waiting", "starting", "ready", "failed"] = "waiting"  # "failed" is final
    since: float = 0.0  # when the stage began; while waiting, when to start
    failures: int = 0  # in a row


@dataclass(frozen=True)
class Tick:
    """Time has passed, and nothing stands in the way of a start."""


@dataclass(frozen=True)
class BecameReady:
    """Every process of the unit is ready."""


@dataclass(frozen=True)
class FinishedRequest:
    """The unit has proved that it works."""


@dataclass(frozen=True)
class Failed:
    exit_code: int = 0  # set if retrying cannot help
    remedied: bool = False  # whether the next start will differ from this one
    requests_suspected: bool = False


@dataclass(frozen=True)
class RequestAtFault:
    """One of the failures was a request's doing, and does not count."""


@dataclass(frozen=True)
class Start:
    """Start the unit's processes."""


@dataclass(frozen=True)
class GiveUp:
    exit_code: int


Event = Tick | BecameReady | FinishedRequest | Failed | RequestAtFault
Action = Start | GiveUp | None


def decide(state: State, event: Event, now: float, max_restarts: int | None) -> tuple[State, Action]:
    """With `max_restarts` None, it never gives up."""
    match state.stage, event:
        case "waiting", Tick() if now >= state.since:
            return replace(state, stage="starting", since=now), Start()
        case "starting", BecameReady():
            return replace(state, stage="ready", since=now), None
        case "ready", FinishedRequest():
            return replace(state, failures=0), None
        case "waiting" | "starting" | "ready", RequestAtFault():
            without_back_off = min(state.since, now)
            return replace(state, since=without_back_off, failures=max(0, state.failures - 1)), None
        case "starting" | "ready", Failed() as failed:
            return _after_failure(state, failed, now, max_restarts)
    return state, None


def _after_failure(state: State, event: Failed, now: float, max_restarts: int | None) -> tuple[State, Action]:
    was_healthy = state.stage == "ready" and now - state.since >= HEALTHY_AFTER
    failures = 0 if was_healthy else state.failures
    if event.remedied:  # there are only so many remedies, so this cannot loop
        return State("waiting", now, failures), None
    failures += 1
    if max_restarts is not None:
        if event.exit_code:
            return State("failed", now, failures), GiveUp(event.exit_code)
        if failures > _failures_allowed(event, max_restarts):
            return State("failed", now, failures), GiveUp(EXIT_TEMPORARY)
    return State("waiting", now + _back_off(failures), failures), None


def _failures_allowed(event: Failed, max_restarts: int) -> int:
    if event.requests_suspected and max_restarts > 0:
        return max_restarts + CRASHES_TO_BLAME  # a request must not take the server down before it can be blamed
    return max_restarts


def _back_off(failures: int) -> float:
    if failures == 1:
        return 0.0
    doublings = min(failures - 2, _MOST_DOUBLINGS)
    return min(LONGEST_DELAY, FIRST_DELAY * 2.0**doublings)
