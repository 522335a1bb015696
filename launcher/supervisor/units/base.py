"""Processes that live and die as one, kept running by the restart policy."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from launcher.config.schema import SupervisorConfig
from launcher.errors import StartError
from launcher.supervisor.incidents.detector import FailureDetector, Finding
from launcher.supervisor.incidents.diagnosis import diagnose, new_incident
from launcher.supervisor.processes.child import Child
from launcher.supervisor.recovery import restart_policy
from launcher.supervisor.recovery.judge import Evidence, Verdict, judge
from shard_proto.causes import Cause
from shard_proto.progress import Phase
from shard_proto.v1.inference_pb2 import Incident

if TYPE_CHECKING:  # the host has the spares, which are units
    from launcher.supervisor.units.host import Host


class Unit(ABC):
    role: str
    gives_up = True  # after supervisor.max_restarts, or when a restart cannot help

    def __init__(self, host: "Host") -> None:
        self.host = host
        self.state = restart_policy.State()
        self.starts = 0
        self.last_incident: Incident | None = None
        self.error: StartError | None = None  # set once it has given up, which only an operator can undo
        self.suspended = False  # stopped on purpose; a suspended unit has no children
        # The processes of the current start. There is a detector for as long as there are any.
        self.children: list[Child] = []
        self._detector: FailureDetector | None = None
        self._killed: list[Child] = []  # of earlier starts, and perhaps not gone yet

    @abstractmethod
    def _launch(self) -> None:
        """Starts the processes, adding each to `children` at once, so that an OSError leaves none behind."""

    @property
    def limits(self) -> SupervisorConfig:
        """The timeouts and the restart budget that apply to it."""
        return self.host.config.supervisor

    @property
    def restarts(self) -> int:
        return max(0, self.starts - 1)

    @property
    def pid(self) -> int | None:
        """Of its first process."""
        return self.children[0].process.pid if self.children else None

    @property
    def ready(self) -> bool:
        return self.state.stage == "ready"

    @property
    def settled(self) -> bool:
        """Whether nothing is about to happen, so that the supervisor can look less often."""
        if self._detector and self._detector.investigating:
            return False
        return self.state.stage in ("ready", "failed")

    @property
    def dying(self) -> bool:
        """Whether processes that it killed may still hold memory or devices."""
        known = self.host.children.all
        self._killed = [child for child in self._killed if child in known and not child.process.gone]
        return bool(self._killed)

    def poll(self, *, may_start: bool = True) -> None:
        now = self.host.now
        finding = self._detector.poll(now, self.limits) if self._detector else None
        if finding:
            self._handle_failure(finding, diagnose(finding, self.host.oom, now))
        if self.children and all(child.ready for child in self.children):
            self.tell_policy(restart_policy.BecameReady())
        if not may_start or self.dying or self._is_held_back:
            return
        if isinstance(self.tell_policy(restart_policy.Tick()), restart_policy.Start):
            self._start()

    def tell_policy(self, event: restart_policy.Event) -> restart_policy.Action:
        max_restarts = self.limits.max_restarts if self.gives_up else None
        self.state, action = restart_policy.decide(self.state, event, self.host.now, max_restarts)
        return action

    def hand_over(self) -> list[Child]:
        """Stops watching the processes, and leaves them to the caller."""
        children = self.children
        self.children = []
        self._detector = None
        return children

    def stop(self) -> None:
        for child in self.hand_over():
            child.process.kill()
            self._killed.append(child)

    def suspend(self) -> None:
        """Stops it until `resume`. That is no failure."""
        self.stop()
        self.suspended = True
        if not self.error:
            self.state = restart_policy.State()

    def resume(self) -> None:
        self.suspended = False

    def _start(self) -> None:
        self.starts += 1
        try:
            self._launch()
        except OSError as error:
            summary = f"cannot start a {self.role}: {error}"
            incident = new_incident(Cause.SPAWN_FAILED, summary, process=self.role, phase=Phase.STARTING.label)
            self._restart_or_give_up(incident, Verdict())
        else:
            self._watch()

    def _watch(self) -> None:
        self._detector = FailureDetector(self.children)

    def _handle_failure(self, finding: Finding, incident: Incident) -> None:
        self._restart_or_give_up(incident, judge(self._evidence(finding, incident)))

    @property
    def _is_held_back(self) -> bool:
        return self.suspended

    @property
    def _has_worked(self) -> bool:
        """Whether the same code has run well here before this start."""
        return False

    def _evidence(self, finding: Finding, incident: Incident) -> Evidence:
        failure = finding.culprit.failure
        return Evidence(
            incident,
            self.host.now,
            reported_exit_code=failure.exit_code if failure else 0,
            was_stopped=finding.stopped,
            has_worked=self._has_worked or finding.culprit.ready,
        )

    def _restart_or_give_up(self, incident: Incident, verdict: Verdict) -> None:
        self.stop()
        remedied = verdict.remedy is not None
        action = self.tell_policy(restart_policy.Failed(verdict.exit_code, remedied, verdict.requests_suspected))
        if isinstance(action, restart_policy.GiveUp):
            reason = "a restart cannot help" if verdict.exit_code else f"failure {self.state.failures} in a row"
            incident.action = f"gave up: {reason}"
            message = f"{incident.summary}; {incident.action}. {incident.advice}"
            self.error = StartError(message, exit_code=action.exit_code)
        else:
            incident.action = self._describe_restart(verdict)
        self._record(incident)

    def _record(self, incident: Incident) -> None:
        self.last_incident = incident
        self.host.incidents.record(incident)

    def _describe_restart(self, verdict: Verdict) -> str:
        text = "restarted"
        delay = self.state.since - self.host.now
        if delay > 0:
            text += f" after {delay:g} s"
        if verdict.remedy:
            text += f" with {verdict.remedy.setting} = {verdict.remedy.value}"
        return text
