"""The next step of a command about one replica: a pure function of its action, its stage and the facts.

    drain    queued → draining → stopping → done
    restart  queued → draining → starting → done
    resume   queued → starting → done

A command is refused only while it is queued, when it has changed nothing. It can fail at any later stage.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Literal, NamedTuple

from launcher.supervisor.units.replica import Duty

Stage = Literal["queued", "draining", "stopping", "starting", "done", "failed", "refused"]


class Facts(NamedTuple):
    """The defaults describe a replica that serves requests beside another."""

    replica: int = 0
    exists: bool = True
    duty: Duty = "serving"
    ready: bool = True
    has_requests: bool = True  # or the router has yet to say
    has_processes: bool = True
    other_users: Sequence[str] = ()  # of its GPUs, once it is drained
    error: str | None = None  # why it has given up, or its whole model has
    last_incident: str | None = None
    why_blocked: str | None = None  # what it waits for, if that may never come

    model: str = ""
    model_is_unloaded: bool = False  # and loads only when a request comes
    others_serve: bool = True  # of the same model; or would, if that were loaded

    under_way: frozenset[str] = frozenset()  # the actions of other commands that are at work on this replica
    other_is_restarting: bool = False  # of the same model, by a command
    reload_is_changing_replicas: bool = False
    server_is_stopping: bool = False

    seconds_in_stage: float = 0.0
    drain_timeout: float = 60.0
    recovery_timeout: float = 600.0


class Effect(Enum):
    BEGIN_DRAINING = auto()
    CANCEL_DRAINING = auto()
    TAKE_OUT = auto()
    START_AFRESH = auto()


class Step(NamedTuple):
    stage: Stage
    detail: str = ""
    effect: Effect | None = None


def decide(action: str, stage: Stage, facts: Facts) -> Step:
    """Ask again, with fresh facts, until the stage stays the same."""
    unsuccessful: Stage = "refused" if stage == "queued" else "failed"
    if facts.server_is_stopping:  # requests may be held for a draining replica, and must still be answered
        return Step(unsuccessful, "the server is stopping", Effect.CANCEL_DRAINING)
    if not facts.exists:
        return Step(unsuccessful, f"the server has no replica {facts.replica} now; `launcher status` lists them")
    match stage:
        case "queued" if facts.reload_is_changing_replicas:
            return Step("queued", "waiting for the reload that is under way")
        case "queued":
            return _BEGINNINGS[action](facts)
        case "draining":
            return _while_draining(action, facts)
        case "stopping":
            return _while_stopping(facts)
        case _:
            return _while_starting(facts)


def _begin_drain(facts: Facts) -> Step:
    if facts.duty == "drained":
        return Step("stopping")
    if not facts.others_serve:
        problem = (
            f"no other replica of {facts.model} is serving, so draining replica {facts.replica} would fail requests"
        )
        advice = f"Add or resume another first, or use `launcher restart {facts.replica}`, which holds them meanwhile"
        return Step("refused", f"{problem}. {advice}")
    return Step("draining", effect=Effect.BEGIN_DRAINING)


def _begin_resume(facts: Facts) -> Step:
    if facts.duty == "drained" or facts.error:
        return Step("starting", effect=Effect.START_AFRESH)
    if "restart" in facts.under_way:
        return Step("starting")
    return Step("starting", effect=Effect.CANCEL_DRAINING)


def _begin_restart(facts: Facts) -> Step:
    if facts.duty == "drained" or "drain" in facts.under_way:
        advice = f"`launcher resume {facts.replica}` puts it back into service"
        return Step("refused", f"replica {facts.replica} is {facts.duty}; {advice}")
    if "restart" in facts.under_way:
        return Step("starting")
    if facts.ready and facts.other_is_restarting and not facts.others_serve:
        return Step("queued", "waiting for the restart of another replica, so that one always serves")
    return Step("draining", effect=Effect.BEGIN_DRAINING)


_BEGINNINGS = {"drain": _begin_drain, "resume": _begin_resume, "restart": _begin_restart}


def _while_draining(action: str, facts: Facts) -> Step:
    if action == "drain" and facts.duty != "drained" and not facts.others_serve:
        detail = (
            f"the other replicas of {facts.model} have stopped serving, so replica {facts.replica} stays in service"
        )
        return Step("failed", detail, Effect.CANCEL_DRAINING)
    if facts.ready and facts.has_requests and facts.seconds_in_stage < facts.drain_timeout:
        limit = f"supervisor.drain_timeout ({facts.drain_timeout:g} s)"
        return Step("draining", f"waiting for its requests to finish, for at most {limit}")
    if action == "drain":
        return Step("stopping", effect=Effect.TAKE_OUT)
    return Step("starting", effect=Effect.START_AFRESH)


def _while_stopping(facts: Facts) -> Step:
    if facts.duty != "drained":
        return Step("done", f"a reload has since given id {facts.replica} to a replica on other cards")
    if facts.has_processes:
        return Step("stopping", "waiting for its processes to end")
    if facts.other_users:
        return Step("done", f"its cards stay in service for {', '.join(facts.other_users)}")
    return Step("done")


def _while_starting(facts: Facts) -> Step:
    if facts.duty == "drained":
        return Step("failed", f"a reload has given id {facts.replica} to a replica on drained cards")
    if facts.error:
        return Step("failed", facts.error)
    if facts.model_is_unloaded:
        return Step("done", f"{facts.model} is not loaded, so the replica starts with its next request")
    if facts.duty == "draining":
        return Step("starting", "waiting for the restart that is under way")
    if facts.ready:
        return Step("done")
    if facts.why_blocked and facts.seconds_in_stage >= facts.recovery_timeout:
        limit = f"supervisor.recovery_timeout ({facts.recovery_timeout:g} s)"
        return Step("failed", f"after {limit}, it still waits for {facts.why_blocked}")
    if facts.why_blocked:
        return Step("starting", f"waiting for {facts.why_blocked}")
    if facts.last_incident:
        return Step("starting", f"starting again after a failure: {facts.last_incident}")
    return Step("starting", "starting its shards")
