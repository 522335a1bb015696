"""One `[[worker]]` command, under the same detector and restart policy as our own processes."""

import math
import signal
from typing import NamedTuple

from launcher.config.schema import SupervisorConfig, WorkerConfig
from launcher.supervisor.incidents.detector import Finding
from launcher.supervisor.processes.child import Child
from launcher.supervisor.processes.worker_child import WorkerChild
from launcher.supervisor.recovery import restart_policy
from launcher.supervisor.recovery.gpu_health import GpuHealth
from launcher.supervisor.units.base import Unit
from launcher.supervisor.units.host import Host
from shard_proto.causes import Cause
from shard_proto.v1.inference_pb2 import Incident, WorkerStatus

_PAUSE_BETWEEN_RUNS = 1.0


class WorkerSpec(NamedTuple):
    """All that a worker is started with. A reload leaves a worker alone if this stays equal."""

    config: WorkerConfig
    gpus: tuple[str, ...] | None  # UUIDs; with None, it sees every GPU that the launcher sees


class Worker(Unit):
    role = "worker"

    def __init__(self, host: Host, spec: WorkerSpec, limits: SupervisorConfig, gpu_health: GpuHealth) -> None:
        super().__init__(host)
        self.spec = spec
        self.name = spec.config.name
        self.exited = False  # without a failure, and for good
        self.is_leaving = False  # once set, it gets no new request, and is terminated when it has none
        self._limits = limits
        self._gpu_health = gpu_health
        self._has_been_ready = False
        self._kill_at: float | None = None  # set once it has been asked to end, which is final

    @property
    def limits(self) -> SupervisorConfig:
        return self._limits

    @property
    def settled(self) -> bool:
        return self.exited or super().settled

    @property
    def terminating(self) -> bool:
        return self._kill_at is not None

    @property
    def is_routed(self) -> bool:
        return bool(self.spec.config.serves)

    @property
    def has_processes(self) -> bool:
        return bool(self.children) or self.dying

    @property
    def status(self) -> WorkerStatus:
        state: str
        if self.exited or self.is_leaving:
            state = "draining" if self.children else "exited"
        elif self.state.stage in ("ready", "failed"):
            state = self.state.stage
        elif self.last_incident:
            state = "recovering"
        else:
            state = "starting"
        pid = self.children[0].process.pid if self.children else None
        return WorkerStatus(name=self.name, state=state, pid=pid, restarts=self.restarts)

    def reconfigure(self, limits: SupervisorConfig, gpu_health: GpuHealth) -> None:
        """A worker outlives reloads, and takes these from whichever config governs the workers."""
        self._limits = limits
        self._gpu_health = gpu_health

    def terminate(self) -> None:
        """Asks it to end, and gives it supervisor.drain_timeout."""
        if self.terminating:
            return
        self.is_leaving = True
        self._kill_at = self.host.now + self.limits.drain_timeout
        for child in self.children:
            child.process.send_signal(signal.SIGTERM)

    def poll(self, *, may_start: bool = True) -> None:
        for child in self.children:
            self._handle_expected_end(child)
        if self.exited or self.terminating:
            return
        was_ready = self.ready
        super().poll(may_start=may_start)
        if self.ready and not was_ready:
            self._has_been_ready = True
            self.children[0].log.info("worker ready", restarts=self.restarts)

    def _handle_expected_end(self, child: Child) -> None:
        """Deals with the ends that are no failure, before the detector sees them."""
        end = child.process.exit
        if end is None:
            if self._kill_at is not None and self.host.now >= self._kill_at:
                child.log.warning("killed: it outlasted SIGTERM by supervisor.drain_timeout")
                self.stop()
            return
        child.process.read_all_output()  # its last line may be the one that makes it ready
        has_finished = end.code == 0 and child.ready
        if has_finished or self.terminating:
            child.log.info("worker exited", exit_code=end.code)
            self.stop()
            self.exited = self.spec.config.restart != "always"
            self.state = restart_policy.State("waiting", self.host.now + _PAUSE_BETWEEN_RUNS)

    def _launch(self) -> None:
        extra_env = {}
        if self.spec.gpus is not None:
            extra_env["CUDA_VISIBLE_DEVICES"] = ",".join(self.spec.gpus)
        child = self.host.children.start_worker(self.spec.config, extra_env, lambda: self.limits.stall_timeout)
        self.children.append(child)

    def _handle_failure(self, finding: Finding, incident: Incident) -> None:
        child = finding.culprit
        assert isinstance(child, WorkerChild)
        gpus = self.spec.gpus or list(self._gpu_health.samples)
        incident.evidence.extend(self._gpu_health.evidence(gpus))
        incident.advice = Cause(incident.cause).worker_advice or incident.advice
        if finding.is_stall:
            incident.evidence.extend(child.ready_url_evidence)
        if finding.is_stall and not child.has_ready_check:
            self._leave_running(child, incident)
        else:
            super()._handle_failure(finding, incident)

    @property
    def _has_worked(self) -> bool:
        return self._has_been_ready

    def _leave_running(self, child: Child, incident: Incident) -> None:
        incident.advice = "It may only be idle. With ready_url or ready_log, a worker that hangs is restarted."
        incident.action = "left running"
        self.host.incidents.record(incident)
        child.progressed_at = math.inf  # so that it is not reported again until it has moved
        self._watch()
