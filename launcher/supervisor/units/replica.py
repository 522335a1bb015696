"""A tensor-parallel group of shards, as the router's side sees any of them, and as it runs on this machine."""

import socket
from abc import abstractmethod
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path

from launcher.supervisor.incidents.detector import Finding
from launcher.supervisor.recovery import restart_policy
from launcher.supervisor.recovery.remedies import Remedies
from launcher.supervisor.units.base import Context, Unit
from launcher.supervisor.units.spares import Spares
from shard_proto.v1.control_pb2 import Assignment, Order, Plan, ReplicaId, Report, Route
from shard_proto.v1.inference_pb2 import Incident, Remedy, ReplicaStatus

_NOT_A_REQUESTS_DOING = ("killed", "weights_changed", "version_mismatch")


class Replica(Unit):
    def __init__(self, context: Context, index: int, plan: Plan) -> None:
        super().__init__(context)
        self.index = index
        self._plan = copy(plan)  # its devices change when a GPU is retired

    @property
    def devices(self) -> Sequence[str]:
        return self._plan.replicas[self.index].devices

    @property
    @abstractmethod
    def route(self) -> Route: ...

    @property
    @abstractmethod
    def remedies(self) -> Sequence[Remedy]: ...

    @property
    def status(self) -> ReplicaStatus:
        state = (
            "ready" if self.ready else "failed" if self.error else "recovering" if self.last_incident else "starting"
        )
        return ReplicaStatus(id=self.index, state=state, restarts=self.restarts)

    @property
    def waits_for_room(self) -> bool:
        """Whether it cannot start until a machine comes free, so that nothing should wait for it."""
        return False

    @property
    def details(self) -> list[str]:
        """The cause and the phases behind its not being ready."""
        cause = [self.last_incident.summary] if self.last_incident else []
        held = [f"replica {self.index} has made way for a reload"] * self.held
        return [*cause, *held, *(child.activity for child in self.children)]

    def hear_router(self, report: Report) -> None:
        """Takes a report once for each time that it names this replica."""
        if not report.HasField("unreachable"):
            self.tell(
                restart_policy.FinishedRequest() if report.HasField("request_finished") else restart_policy.Excused()
            )


class LocalReplica(Replica):
    role = "shard"

    def __init__(self, context: Context, index: int, plan: Plan, spares: Spares, remedies: Remedies, run: Path) -> None:
        super().__init__(context, index, plan)
        self._spares, self._remedies, self._run = spares, remedies, run
        self._listening, self._requests_suspected = Route(), False

    @property
    def remedies(self) -> Sequence[Remedy]:
        return list(self._remedies.in_force.values())

    @property
    def status(self) -> ReplicaStatus:
        status = super().status
        status.node = socket.gethostname()
        status.shards.extend(child.status for child in self.children if child.process.pid)
        return status

    @property
    def route(self) -> Route:
        several = len(self._plan.replicas) > 1 or self.context.remote_access
        group = self._plan.replicas[self.index]
        remembered = min(group.cache_tokens, group.prefix_cache_tokens) if several else 0
        return Route(
            replica=ReplicaId(generation=self._plan.generation, index=self.index),
            endpoint=self._listening.endpoint if self.ready else "",
            key=self._listening.key,
            requests_suspected=self._requests_suspected,
            prefix_tokens=remembered,
        )

    @property
    def _prefix(self) -> str:
        return f"{self.index}-{self.restarts}"

    def poll(self, *, may_start: bool = True) -> None:
        for rank, child in enumerate(self.children):
            group = self._plan.replicas[self.index]
            child.failure = child.failure or self.context.gpus.verdict(group, rank, serving=self.ready)
        super().poll(may_start=may_start)

    def hold(self) -> None:
        super().hold()
        self._requests_suspected = False

    def stop(self) -> None:
        super().stop()
        for path in self._run.glob(f"{self._prefix}.*"):
            path.unlink(missing_ok=True)

    def _launch(self) -> None:
        plan = self._plan
        self.context.gpus.replace_retired(plan.replicas[self.index])
        for rank in range(len(plan.replicas[self.index].devices)):
            self.children.append(child := self._spares.take(self._remedies.environment()))
            child.assignment = Assignment(
                plan=plan,
                replica=self.index,
                rank=rank,
                rendezvous=str(self._run / self._prefix),
                backend=self._remedies.backend(plan.replicas[self.index]),
                cpu_isa=self._remedies.cpu_isa(plan),
                cache_scale=self._remedies.cache_scale,
                environment=self._remedies.nccl_environment(),
                remote_access=self.context.remote_access,
            )
            child.on_report = lambda report: self._listening.CopyFrom(report.listening)
            child.more_tags = dict(self.context.shard_tags)
            child.send(Order(assignment=child.assignment))

    def _assess(self, finding: Finding, incident: Incident) -> restart_policy.Failed:
        gpus, devices = self.context.gpus, self.devices
        incident.evidence.extend(gpus.evidence(devices))
        from_outside = finding.stopped or incident.cause in _NOT_A_REQUESTS_DOING or gpus.any_retired(devices)
        suspected = self.ready and bool(self.children[0].progress.busy) and not from_outside
        if self.ready:  # a later failed start must not change what the router hears about this loss
            self._requests_suspected = suspected
        crashed = finding.culprit.assignment
        curable = crashed and not finding.stopped and not gpus.any_retired(devices)
        if crashed and curable and (remedy := self._remedies.consider(incident, crashed)):
            incident.action = f" with {remedy.setting} = {remedy.value}"
            return restart_policy.Failed(remedied=True)
        return replace(super()._assess(finding, incident), requests_suspected=suspected)
