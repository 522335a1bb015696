"""A replica whose shards run on this machine."""

import socket
from collections.abc import Sequence

from launcher.supervisor.incidents.detector import Finding
from launcher.supervisor.recovery.allocator import Placement
from launcher.supervisor.recovery.judge import Judgement, judge_shard_failure
from launcher.supervisor.units.host import Host
from launcher.supervisor.units.replica import GenerationState, Replica
from shard_proto.v1.control_pb2 import Assignment, Order, Report, Route
from shard_proto.v1.inference_pb2 import Incident, Remedy, ReplicaStatus


class LocalReplica(Replica):
    """Its children are its shards, in the order of their ranks."""

    role = "shard"

    def __init__(self, host: Host, generation: GenerationState, index: int, placement: Placement) -> None:
        super().__init__(host, generation, index, placement)
        self._listening = Route()  # as rank 0 reported it
        self._requests_suspected = False  # of causing its latest loss from service

    @property
    def remedies(self) -> Sequence[Remedy]:
        return list(self.generation.remedies.in_force.values())

    @property
    def status(self) -> ReplicaStatus:
        status = super().status
        status.node = socket.gethostname()
        status.shards.extend(child.status for child in self.children if child.process.pid)
        return status

    @property
    def route(self) -> Route:
        return Route(
            replica=self.id,
            endpoint=self._listening.endpoint if self.ready else "",
            key=self._listening.key,
            requests_suspected=self._requests_suspected,
            prefix_tokens=self._prefix_tokens,
        )

    @property
    def _prefix_tokens(self) -> int:
        """About how many tokens it remembers. That matters only to a router with replicas to choose from."""
        plan = self.generation.plan
        if len(plan.replicas) == 1 and not self.host.node:
            return 0
        replica_plan = plan.replicas[self.index]
        return min(replica_plan.cache_tokens, replica_plan.prefix_cache_tokens)

    @property
    def _file_stem(self) -> str:
        """Begins the names of this start's sockets and files, so that no start finds those of another."""
        return f"{self.index}-{self.restarts}"

    def poll(self, *, may_start: bool = True) -> None:
        for rank, child in enumerate(self.children):
            if not child.failure:
                child.failure = self.host.devices.check_device(self.placement, rank, serving=self.ready)
        super().poll(may_start=may_start)

    def suspend(self) -> None:
        super().suspend()
        self._requests_suspected = False

    def stop(self) -> None:
        super().stop()
        for path in self.generation.folder.glob(f"{self._file_stem}.*"):
            path.unlink(missing_ok=True)

    def _launch(self) -> None:
        self.host.devices.promote_standby(self.placement)
        for rank in range(len(self.placement.devices)):
            child = self.host.spares.take(self.generation.remedies.torch_environment())
            self.children.append(child)
            child.assignment = self._assignment(rank)
            child.on_report = self._handle_report
            if node := self.host.node:
                child.more_tags = {"replica": node.replica, "node": node.name}
            child.send(Order(assignment=child.assignment))

    def _assignment(self, rank: int) -> Assignment:
        plan = self.generation.plan
        remedies = self.generation.remedies
        assignment = Assignment(
            plan=plan,
            replica=self.index,
            rank=rank,
            rendezvous=str(self.generation.folder / self._file_stem),
            backend=remedies.backend(plan.replicas[self.index]),
            cpu_isa=remedies.cpu_isa(plan),
            cache_scale=remedies.cache_scale,
            environment=remedies.nccl_environment(),
            remote_access=self.host.node.remote_access if self.host.node else None,
        )
        assignment.plan.replicas[self.index].devices[:] = self.placement.devices  # in its own copy of the plan
        return assignment

    def _handle_report(self, report: Report) -> None:
        self._listening.CopyFrom(report.listening)

    def _handle_failure(self, finding: Finding, incident: Incident) -> None:
        gpu_health = self.host.devices.health(self.placement.generation)
        incident.evidence.extend(gpu_health.evidence(self.placement.devices))
        judgement = self._judge_failure(finding, incident)
        if self.ready:  # a later failed start must not change what the router hears about this loss
            self._requests_suspected = judgement.requests_suspected
        self._restart_or_give_up(incident, judgement)

    def _judge_failure(self, finding: Finding, incident: Incident) -> Judgement:
        leader = self.children[0]
        return judge_shard_failure(
            finding,
            incident,
            self.generation.remedies,
            has_worked=self.generation.has_served,
            had_requests=self.ready and bool(leader.progress.busy),
            gpu_retired=self.host.devices.has_retired_gpu(self.placement),
        )
