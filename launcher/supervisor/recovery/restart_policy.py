"""When to start again and when to give up: a pure function of state, event and time."""

from dataclasses import dataclass, replace
from typing import Literal

from shard_proto.child import EXIT_TEMPORARY

HEALTHY_AFTER = 60.0
FIRST_DELAY = 0.25
LONGEST_DELAY = 30.0
CRASHES_TO_CONVICT = 4  # the router needs two to suspect a request, and two more to be sure


@dataclass(frozen=True)
class State:
    stage: Literal["waiting", "starting", "ready", "failed"] = "waiting"
    since: float = 0.0  # while waiting: when to start
    failures: int = 0  # in a row


@dataclass(frozen=True)
class Tick:
    """Time has passed, and nothing stands in the way of a start."""


@dataclass(frozen=True)
class BecameReady:
    pass


@dataclass(frozen=True)
class FinishedRequest:
    pass


@dataclass(frozen=True)
class Failed:
    exit_code: int = 0  # set if retrying cannot help
    remedied: bool = False
    requests_suspected: bool = False


@dataclass(frozen=True)
class Excused:
    """One of the failures was a request's doing."""


@dataclass(frozen=True)
class Start:
    pass


@dataclass(frozen=True)
class GiveUp:
    exit_code: int


Event = Tick | BecameReady | FinishedRequest | Failed | Excused


def decide(state: State, event: Event, now: float, max_restarts: int | None) -> tuple[State, Start | GiveUp | None]:
    """With `max_restarts` None, it never gives up."""
    match state.stage, event:
        case "waiting", Tick() if now >= state.since:
            return replace(state, stage="starting", since=now), Start()
        case "starting", BecameReady():
            return replace(state, stage="ready", since=now), None
        case "ready", FinishedRequest():
            return replace(state, failures=0), None
        case "waiting" | "starting" | "ready", Excused():
            since = min(state.since, now)
            return replace(state, since=since, failures=max(0, state.failures - 1)), None
        case "starting" | "ready", Failed() as failed:
            return _after_failure(state, failed, now, max_restarts)
    return state, None


def _after_failure(state: State, event: Failed, now: float, limit: int | None) -> tuple[State, GiveUp | None]:
    failures = 0 if state.stage == "ready" and now - state.since >= HEALTHY_AFTER else state.failures
    if event.remedied:  # there are only so many remedies, so this cannot loop
        return State("waiting", now, failures), None
    failures += 1
    if limit is not None:
        # A request must not take the server down in the crashes that it takes to convict it.
        allowed = limit + CRASHES_TO_CONVICT if event.requests_suspected and limit else limit
        if event.exit_code or failures > allowed:
            return State("failed", now, failures), GiveUp(event.exit_code or EXIT_TEMPORARY)
    delay = 0.0 if failures == 1 else min(LONGEST_DELAY, FIRST_DELAY * 2 ** min(failures - 2, 32))
    return State("waiting", now + delay, failures), None
