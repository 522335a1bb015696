"""The `[[worker]]` commands: each a unit under the usual policy, and all of them kept in line with the config."""

import math
import signal
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from launcher.config.schema import WorkerConfig
from launcher.errors import StartError
from launcher.supervisor.incidents.causes import FOR_WORKERS
from launcher.supervisor.incidents.detector import Finding
from launcher.supervisor.recovery import restart_policy
from launcher.supervisor.units.base import Context, Unit
from launcher.supervisor.units.worker_child import Foreign
from shard_proto.v1.inference_pb2 import Incident, WorkerStatus

_PAUSE_BETWEEN_RUNS = 1.0


class Wanted(NamedTuple):
    config: WorkerConfig
    gpus: tuple[str, ...] | None  # UUIDs


class Worker(Unit):
    role = "worker"

    def __init__(self, context: Context, wanted: Wanted) -> None:
        super().__init__(context)
        self.wanted, self.name = wanted, wanted.config.name
        self.exited = False  # cleanly, and for good
        self._kill_at: float | None = None

    @property
    def settled(self) -> bool:
        return self.exited or super().settled

    @property
    def retiring(self) -> bool:
        return self._kill_at is not None

    @property
    def status(self) -> WorkerStatus:
        state: str = self.state.stage
        if self.exited or self.retiring:
            state = "draining" if self.children else "exited"
        elif state not in ("ready", "failed"):
            state = "recovering" if self.last_incident else "starting"
        pid = self.children[0].process.pid if self.children else None
        return WorkerStatus(name=self.name, state=state, pid=pid, restarts=self.restarts)

    def retire(self) -> None:
        """Asks it to end, and gives it supervisor.drain_timeout."""
        if self._kill_at is None:
            self._kill_at = self.context.now + self.context.config.supervisor.drain_timeout
            for child in self.children:
                child.process.send_signal(signal.SIGTERM)

    def poll(self, *, may_start: bool = True) -> None:
        for child in self.children:
            if end := child.process.exit:
                child.process.read_all_output()
            if self._kill_at is not None and not end and self.context.now >= self._kill_at:
                child.log.warning("killed: it outlasted SIGTERM by supervisor.drain_timeout")
                self.stop()
            elif end and ((end.code == 0 and child.ready) or self.retiring):
                child.log.info("worker exited", exit_code=end.code)
                self.stop()
                self.exited = self.wanted.config.restart != "always"
                self.state = restart_policy.State("waiting", self.context.now + _PAUSE_BETWEEN_RUNS)
        if not (self.exited or self.retiring):
            was_ready = self.ready
            super().poll(may_start=may_start)
            if self.ready and not was_ready:
                self.children[0].log.info("worker ready", restarts=self.restarts)

    def _launch(self) -> None:
        (config, gpus), family = self.wanted, self.context.family
        pinned = {} if gpus is None else {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
        environment = {"PYTHONUNBUFFERED": "1", **family.inherited, "PWD": config.cwd, **config.env, **pinned}
        self.children.append(
            Foreign(family.reactor, config, environment, lambda: self.context.config.supervisor.stall_timeout)
        )
        family.children += self.children

    def _conclude(self, finding: Finding, incident: Incident) -> None:
        child = finding.culprit
        incident.evidence.extend(self.context.gpus.evidence(self.wanted.gpus or list(self.context.gpus.samples)))
        incident.advice = FOR_WORKERS.get(incident.cause, incident.advice)
        if isinstance(child, Foreign) and finding.stalled_for is not None:
            incident.evidence.extend(child.probe_evidence)
        if not (isinstance(child, Foreign) and child.unchecked and finding.stalled_for is not None):
            super()._conclude(finding, incident)
            return
        incident.advice = "It may only be idle. With ready_url or ready_log, a worker that hangs is restarted."
        incident.action = "left running"
        self.context.ledger.record(incident)
        child.moved_at = math.inf  # until it moves again
        self._watch()


class Workers:
    def __init__(self) -> None:
        self.all: list[Worker] = []

    def settled(self, wanted: Sequence[Wanted], ignored: Sequence[Wanted] = ()) -> bool:
        """Whether these, and no others, are there, and are up or have ended."""
        present = [each for each in self.all if each.wanted in wanted and not each.retiring]
        is_complete = len(present) == len(self.all) == len(wanted)
        return is_complete and all(each.settled or each.wanted in ignored for each in present)

    @property
    def running(self) -> bool:
        return any(worker.children or worker.dying for worker in self.all)

    @property
    def any_ready(self) -> bool:
        return any(worker.ready for worker in self.all)

    def error(self, ignored: Sequence[Wanted] = ()) -> StartError | None:
        errors = (each.error for each in self.all if not each.retiring and each.wanted not in ignored)
        return next(filter(None, errors), None)

    def forget_failed(self) -> None:
        self.all = [worker for worker in self.all if not worker.error]

    def retire(self) -> None:
        for worker in self.all:
            worker.retire()

    def poll(self, context: Context, wanted: Sequence[Wanted], *, stopping: bool) -> None:
        """Unchanged ones are left alone. The others go before any new one starts, which may need their ports."""
        for worker in self.all:
            worker.context = replace(context, has_served=worker.context.has_served or worker.ready)
            if worker.wanted not in wanted:
                worker.retire()
            worker.poll(may_start=not stopping)
        if stopping:
            return
        self.all = [worker for worker in self.all if not worker.retiring or worker.children or worker.dying]
        if not any(worker.retiring for worker in self.all):
            present, fresh = [worker.wanted for worker in self.all], replace(context, has_served=False)
            self.all += [Worker(fresh, each) for each in wanted if each not in present]
