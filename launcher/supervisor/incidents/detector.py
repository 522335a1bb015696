"""Notices that a group of processes has failed, and finds the one at fault."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from launcher.config.schema import SupervisorConfig
from launcher.supervisor.incidents import evidence
from launcher.supervisor.processes.child import Child
from shard_proto.progress import Phase

SECONDARY = "collective_failed"
_PATIENCE = 1.0  # for an exit status, or for the death behind a peer's error


@dataclass
class Finding:
    culprit: Child
    stalled_for: float | None = None
    stopped: bool = False
    witness: Child | None = None  # the peer whose collective failed, if the culprit lives
    evidence: list[str] = field(default_factory=list)
    stacks: str = ""


class Inquest:
    """Watches one start of a group. Call `poll` until it returns a finding."""

    def __init__(self, children: Sequence[Child], config: Callable[[], SupervisorConfig]) -> None:
        self._children, self._config = children, config
        self._trouble_at: float | None = None
        self._stall: Finding | None = None
        self._stacks: list[str] = []
        self._stacks_at = 0.0

    @property
    def open(self) -> bool:
        return self._trouble_at is not None

    def poll(self, now: float) -> Finding | None:
        if self._stall:
            return self._await_stacks(self._stall, now)
        for child in self._children:
            if child.process.exit:
                child.read_reports()  # its last words may still be in the socket
        if failed := [child for child in self._children if child.process.exit or child.failure]:
            return self._after_death(failed, now)
        if stalled := [child for child in self._children if self._has_stalled(child, now)]:
            self._open_stall(stalled, now)
        return None

    def _after_death(self, failed: list[Child], now: float) -> Finding | None:
        self._trouble_at = now if self._trouble_at is None else self._trouble_at
        overdue = now - self._trouble_at >= _PATIENCE
        primary = [child for child in failed if not (child.failure and child.failure.cause == SECONDARY)]
        if primary and (overdue or primary[0].process.exit):
            return Finding(primary[0], stacks=primary[0].stacks())
        if not overdue:
            return None
        culprit = min(self._children, key=lambda child: (child.progress.collectives_entered, child in failed))
        return Finding(culprit, witness=failed[0], evidence=self._positions())

    def _has_stalled(self, child: Child, now: float) -> bool:
        if child.in_collective and any(self._is_catching_up(peer, child) for peer in self._children):
            child.moved_at = now  # that peer's own clock decides
        limits = self._config()  # a reload may have changed them
        starting = child.phase not in (Phase.SERVING, Phase.WAITING, Phase.PROBING)
        return now - child.moved_at > (limits.startup_stall_timeout if starting else limits.stall_timeout)

    @staticmethod
    def _is_catching_up(peer: Child, waiter: Child) -> bool:
        behind = peer.progress.collectives_entered < waiter.progress.collectives_entered
        return behind and (peer.phase != Phase.SERVING or bool(peer.progress.busy))

    def _open_stall(self, stalled: list[Child], now: float) -> None:
        stopped = [child for child in self._children if evidence.is_stopped(child.process.pid)]

        def innocence(child: Child) -> tuple[bool, int, bool, bool]:
            return (child not in stopped, child.progress.collectives_entered, child not in stalled, child.in_collective)

        culprit = min(self._children, key=innocence)
        facts = self._positions()
        for child in self._children:  # before any signal disturbs them
            facts.append(f"{child.name}: {evidence.threads(child.process.pid)}")
            facts += [f"{child.name}: {fact}" for fact in evidence.descendants(child.process.pid)]
        silence = now - min(child.moved_at for child in stalled)
        self._stall, self._trouble_at = Finding(culprit, silence, culprit in stopped, evidence=facts), now
        for child in self._children:
            child.ask_for_stacks()

    def _await_stacks(self, stall: Finding, now: float) -> Finding | None:
        ordered = sorted(self._children, key=lambda child: child is not stall.culprit)
        stacks = [child.stacks() for child in ordered]
        if stacks != self._stacks:
            self._stacks, self._stacks_at = stacks, now
        written = all(stacks) and now - self._stacks_at >= 0.05
        if not written and now - (self._trouble_at or 0) < stall.culprit.stack_patience:
            return None
        answers = [stack or "(it did not answer the request for a stack)" for stack in stacks]
        titled = [f"{child.name}:\n{answer}" for child, answer in zip(ordered, answers, strict=True)]
        stall.stacks = "\n".join(titled if len(ordered) > 1 else answers)
        return stall

    def _positions(self) -> list[str]:
        return [
            f"{child.name}: phase {child.phase.label}, step {child.progress.step}, "
            f"{'waiting in' if child.in_collective else 'past'} collective {child.progress.collectives_entered}"
            for child in self._children
            if len(self._children) > 1
        ]
