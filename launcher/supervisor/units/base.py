"""Processes that live and die as one, kept running by the restart policy."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

from launcher.config import Config
from launcher.errors import StartError
from launcher.host.cgroup import Cgroups
from launcher.supervisor.incidents.detector import Finding, Inquest
from launcher.supervisor.incidents.diagnosis import diagnose, new_incident
from launcher.supervisor.incidents.evidence import OomWatch
from launcher.supervisor.incidents.history import Ledger
from launcher.supervisor.processes.child import Child
from launcher.supervisor.processes.children import Family
from launcher.supervisor.recovery import restart_policy
from launcher.supervisor.recovery.gpu_health import GpuHealth
from shard_proto.child import EXIT_CONFIG
from shard_proto.v1.control_pb2 import RemoteAccess
from shard_proto.v1.inference_pb2 import Incident

_SAME_EVERY_TIME = ("illegal_instruction", "self_test_failed")


@dataclass
class Context:
    """What all units share."""

    config: Config
    family: Family
    ledger: Ledger = field(default_factory=Ledger)
    oom: OomWatch = field(default_factory=lambda: OomWatch(Cgroups()))
    gpus: GpuHealth = field(default_factory=GpuHealth)
    has_served: bool = False
    link_secret: bytes = field(default_factory=lambda: os.urandom(32), repr=False)
    # On a cluster's node:
    remote_access: RemoteAccess | None = None
    shard_tags: Mapping[str, object] = field(default_factory=dict)

    @property
    def now(self) -> float:
        return self.family.reactor.now


class Unit(ABC):
    role: str
    gives_up = True

    def __init__(self, context: Context) -> None:
        self.context = context
        self.children: list[Child] = []
        self.state = restart_policy.State()
        self.starts = 0
        self.last_incident: Incident | None = None
        self.error: StartError | None = None  # set once it has given up
        self.held = False  # stopped on purpose
        self._inquest: Inquest | None = None
        self._dying: list[Child] = []

    @abstractmethod
    def _launch(self) -> None:
        """Starts the processes, adding each to `children`."""

    def _assess(self, finding: Finding, incident: Incident) -> restart_policy.Failed:
        """What a failure means for the policy. May note a remedy in `incident.action`."""
        failure = finding.culprit.failure
        hopeless = incident.cause in _SAME_EVERY_TIME and not self.context.has_served and not finding.culprit.ready
        return restart_policy.Failed(EXIT_CONFIG if hopeless else failure.exit_code if failure else 0)

    @property
    def restarts(self) -> int:
        return max(0, self.starts - 1)

    @property
    def ready(self) -> bool:
        return self.state.stage == "ready"

    @property
    def settled(self) -> bool:
        """Whether nothing is about to happen, so that the supervisor can look less often."""
        return self.state.stage in ("ready", "failed") and not (self._inquest and self._inquest.open)

    @property
    def dying(self) -> bool:
        known = self.context.family.children
        self._dying = [child for child in self._dying if child in known and not child.process.gone]
        return bool(self._dying)

    def poll(self, *, may_start: bool = True) -> None:
        if self._inquest and (finding := self._inquest.poll(self.context.now)):
            self._conclude(finding, diagnose(finding, self.context.oom, self.context.now))
        if self.children and all(child.ready for child in self.children):
            self.tell(restart_policy.BecameReady())
        # Their memory and devices are needed, so the next start waits until the last one's processes are gone.
        if may_start and not (self.dying or self.held) and self.tell(restart_policy.Tick()):
            self._start()

    def tell(self, event: restart_policy.Event) -> restart_policy.Start | restart_policy.GiveUp | None:
        limit = self.context.config.supervisor.max_restarts if self.gives_up else None
        self.state, action = restart_policy.decide(self.state, event, self.context.now, limit)
        return action

    def release(self) -> list[Child]:
        """Stops watching the processes and hands them over."""
        children, self.children, self._inquest = self.children, [], None
        return children

    def stop(self) -> None:
        for child in self.release():
            child.process.kill()
            self._dying.append(child)

    def hold(self) -> None:
        """Stops it until `resume`. That is no failure."""
        self.stop()
        self.held, self.state = True, self.state if self.error else restart_policy.State()

    def resume(self) -> None:
        self.held = False

    def _conclude(self, finding: Finding, incident: Incident) -> None:
        self._fail(incident, self._assess(finding, incident))

    def _watch(self) -> None:
        self._inquest = Inquest(self.children, lambda: self.context.config.supervisor)

    def _start(self) -> None:
        self.starts += 1
        try:
            self._launch()
        except OSError as error:
            summary = f"cannot start a {self.role}: {error}"
            self._fail(
                new_incident("spawn_failed", summary, process=self.role, phase="starting"), restart_policy.Failed()
            )
        else:
            self._watch()

    def _fail(self, incident: Incident, event: restart_policy.Failed) -> None:
        self.stop()
        if isinstance(action := self.tell(event), restart_policy.GiveUp):
            why = "a restart cannot help" if event.exit_code else f"failure {self.state.failures} in a row"
            incident.action = f"gave up: {why}"
            self.error = StartError(
                f"{incident.summary}; {incident.action}. {incident.advice}", exit_code=action.exit_code
            )
        else:
            delay = self.state.since - self.context.now
            incident.action = "restarted" + (f" after {delay:g} s" if delay > 0 else "") + incident.action
        self.last_incident = incident
        self.context.ledger.record(incident)
