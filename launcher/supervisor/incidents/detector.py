"""Notices that a group of processes has died or stalled, and finds the one at fault."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from launcher.config.schema import SupervisorConfig
from launcher.supervisor.processes.child import Child
from shard_proto.causes import Cause
from shard_proto.progress import Phase

_WAIT_FOR_A_DEATH = 1.0  # for an exit status, or for the death that caused a peer's error
_STACKS_COMPLETE_AFTER = 0.05  # without a change
_PHASES_UNDER_STALL_TIMEOUT = (Phase.SERVING, Phase.WAITING, Phase.PROBING)  # the rest have startup_stall_timeout


@dataclass
class Finding:
    culprit: Child
    stalled_for: float | None = None  # set if this is a stall, and not a death
    stopped: bool = False  # whether the stall came from SIGSTOP or a debugger
    witness: Child | None = None  # the peer whose collective failed, if the culprit lives
    evidence: list[str] = field(default_factory=list)
    stacks: str = ""

    @property
    def is_stall(self) -> bool:
        return self.stalled_for is not None


class FailureDetector:
    """Watches one start of a group. Call `poll` until it returns a finding, and then no more."""

    def __init__(self, children: Sequence[Child]) -> None:
        self._children = children
        self._noticed_at: float | None = None  # when the first sign of a failure was seen
        self._stall: Finding | None = None  # a stall whose stacks are still being written
        self._stacks: list[str] = []
        self._stacks_changed_at = 0.0

    @property
    def investigating(self) -> bool:
        """Whether it has noticed a failure, and waits for more evidence."""
        return self._noticed_at is not None

    def poll(self, now: float, limits: SupervisorConfig) -> Finding | None:
        if self._stall:
            return self._collect_stacks(self._stall, now)
        for child in self._children:
            if child.process.exit:
                child.read_reports()  # its last words may still be in the socket
        failed = [child for child in self._children if child.process.exit or child.failure]
        if failed:
            return self._find_first_to_fail(failed, now)
        stalled = [child for child in self._children if self._has_stalled(child, now, limits)]
        if stalled:
            self._investigate_stall(stalled, now)
        return None

    def _find_first_to_fail(self, failed: list[Child], now: float) -> Finding | None:
        if self._noticed_at is None:
            self._noticed_at = now
        waited_enough = now - self._noticed_at >= _WAIT_FOR_A_DEATH
        primary = next((child for child in failed if not _only_lost_a_peer(child)), None)
        if primary and (primary.process.exit or waited_enough):
            return Finding(primary, stacks=primary.stacks())
        if not waited_enough:
            return None
        # Collectives failed although nobody died, so the rank that is furthest behind is out of step.
        # Among equals, that is one which has not complained itself.
        silent_first = sorted(self._children, key=lambda child: child in failed)
        culprit = min(silent_first, key=lambda child: child.progress.collectives_entered)
        return Finding(culprit, witness=failed[0], evidence=self._positions())

    def _has_stalled(self, child: Child, now: float, limits: SupervisorConfig) -> bool:
        if child.in_collective and any(_is_catching_up(peer, child) for peer in self._children):
            child.progressed_at = now  # that peer's own progress decides
        timeout = limits.stall_timeout if child.phase in _PHASES_UNDER_STALL_TIMEOUT else limits.startup_stall_timeout
        return now - child.progressed_at > timeout

    def _investigate_stall(self, stalled: list[Child], now: float) -> None:
        stopped = [child for child in self._children if child.process.is_stopped()]
        # If every rank waits for its GPU, all have launched as much, and only the GPUs' own counts differ.
        wait_for_gpus = all(child.progress.collectives_reached for child in self._children)

        def likeliest_culprit_first(child: Child) -> tuple[bool, int, bool, bool]:
            progress = child.progress
            position = progress.collectives_reached if wait_for_gpus else progress.collectives_entered
            return (
                child not in stopped,  # one that was stopped,
                position,  # or else the one that is furthest behind,
                child not in stalled,  # or else one that has stalled,
                child.in_collective,  # or else one that waits for nobody
            )

        culprit = min(self._children, key=likeliest_culprit_first)
        evidence = self._positions()
        for child in self._children:  # before any signal disturbs them
            evidence += [f"{child.name}: {fact}" for fact in child.process.describe()]
        stalled_for = now - min(child.progressed_at for child in stalled)
        self._stall = Finding(culprit, stalled_for, stopped=culprit in stopped, evidence=evidence)
        self._noticed_at = now
        for child in self._children:
            child.ask_for_stacks()

    def _collect_stacks(self, stall: Finding, now: float) -> Finding | None:
        culprit_first = sorted(self._children, key=lambda child: child is not stall.culprit)
        stacks = [child.stacks() for child in culprit_first]
        if stacks != self._stacks:
            self._stacks = stacks
            self._stacks_changed_at = now
        complete = all(stacks) and now - self._stacks_changed_at >= _STACKS_COMPLETE_AFTER
        waited = now - (self._noticed_at or 0)
        if not complete and waited < stall.culprit.stack_timeout:
            return None
        answers = [stack or "(it did not answer the request for a stack)" for stack in stacks]
        if len(answers) > 1:
            answers = [f"{child.name}:\n{answer}" for child, answer in zip(culprit_first, answers, strict=True)]
        stall.stacks = "\n".join(answers)
        return stall

    def _positions(self) -> list[str]:
        """How far each rank has come, if there are several."""
        if len(self._children) == 1:
            return []
        return [_position(child) for child in self._children]


def _only_lost_a_peer(child: Child) -> bool:
    return child.failure is not None and child.failure.cause == Cause.COLLECTIVE_FAILED


def _is_catching_up(peer: Child, waiter: Child) -> bool:
    is_behind = peer.progress.collectives_entered < waiter.progress.collectives_entered
    is_idle = peer.phase == Phase.SERVING and not peer.progress.busy
    return is_behind and not is_idle


def _position(child: Child) -> str:
    relation = "waiting in" if child.in_collective else "past"
    collective = f"{relation} collective {child.progress.collectives_entered}"
    if reached := child.progress.collectives_reached:
        collective += f", its GPU's count at {reached}"
    return f"{child.name}: phase {child.phase.label}, step {child.progress.step}, {collective}"
