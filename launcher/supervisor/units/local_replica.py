"""A replica whose shards run on this machine."""

import os
import secrets
import socket
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from launcher.supervisor.incidents.detector import Finding
from launcher.supervisor.processes.memory_file import MemoryFile
from launcher.supervisor.recovery import restart_policy
from launcher.supervisor.recovery.allocator import Placement
from launcher.supervisor.units.host import Host
from launcher.supervisor.units.replica import GenerationState, Replica
from shard_proto.causes import Cause
from shard_proto.v1.control_pb2 import Assignment, Failure, Order, Report, Route, StepMemory
from shard_proto.v1.inference_pb2 import Incident, Remedy, ReplicaStatus


class LocalReplica(Replica):
    """Its children are its shards, in the order of their ranks."""

    role = "shard"

    def __init__(self, host: Host, generation: GenerationState, index: int, placement: Placement) -> None:
        super().__init__(host, generation, index, placement)
        self._listening = Route()  # as rank 0 reported it
        self._latest_loss = Route()  # what the router must know about its latest loss from service
        # By rank, what its GPUs measured, and under which settings. A restart with the same ones need not measure.
        self._step_memory: dict[int, StepMemory] = {}
        self._measured_under: tuple[object, ...] = ()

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
        route = Route(
            endpoint=self._listening.endpoint if self.ready else "",
            key=self._listening.key,
            prefix_tokens=self._prefix_tokens,
        )
        route.MergeFrom(self._latest_loss)
        return route

    @property
    def _prefix_tokens(self) -> int:
        """About how many tokens it remembers. That matters only to a router with replicas to choose from."""
        plan = self.generation.plan
        if len(plan.replicas) == 1 and not self.host.node:
            return 0
        replica_plan = plan.replicas[self.index]
        return min(replica_plan.cache_tokens, replica_plan.prefix_cache_tokens)

    def poll(self, *, may_start: bool = True) -> None:
        for rank, child in enumerate(self.children):
            if not child.failure:
                child.failure = self.host.devices.check_device(self.placement, rank, serving=self.ready)
        super().poll(may_start=may_start)

    def suspend(self) -> None:
        super().suspend()
        self._latest_loss = Route()

    def move_to(self, generation: GenerationState, placement: Placement) -> None:
        super().move_to(generation, placement)
        self.follow_remedies()

    def follow_remedies(self) -> None:
        """Restarts it if it runs under a remedy that has ended. That is no failure, and its requests move."""
        assignment = self.children[0].assignment if self.children else None
        if assignment and _remedied_settings(assignment) != _remedied_settings(self._assignment(rank=0)):
            self.suspend()
            self.resume()

    def handle_router_report(self, report: Report) -> None:
        super().handle_router_report(report)
        if not self.ready:
            return
        leader = self.children[0]
        if report.HasField("unreachable"):
            leader.failure = Failure(cause=Cause.UNREACHABLE, summary="the router cannot connect to it")
        elif report.HasField("unattended"):
            leader.failure = Failure(cause=Cause.UNATTENDED, summary="it does not have a request that it was sent")
        elif report.HasField("silent") and not leader.progress.busy:  # in a long step, its progress decides
            leader.failure = Failure(cause=Cause.UNATTENDED, summary="it is idle, although it was sent a request")

    def _launch(self) -> None:
        self.host.devices.promote_standby(self.placement)
        settings = _remedied_settings(self._assignment(rank=0))
        step_memory = self._step_memory if settings == self._measured_under else {}
        self._step_memory = {}  # so that a start that fails is followed by a full one
        self._measured_under = settings
        if len(step_memory) < len(self.placement.devices):  # the ranks measure together, or not at all
            step_memory = {}
        rendezvous = secrets.token_hex()
        with closing(MemoryFile.create("store")) as store:
            for rank in range(len(self.placement.devices)):
                child = self.host.spares.take(self.generation.remedies.torch_environment())
                self.children.append(child)
                child.assignment = self._assignment(rank)
                child.assignment.rendezvous = rendezvous
                child.assignment.store_file = child.share(store)
                if self.generation.plan.device == "cpu":
                    child.assignment.repack_file = self.generation.repack_files.share(rank, child)
                if step_memory:
                    child.assignment.step_memory.CopyFrom(step_memory[rank])
                child.on_report = partial(self._handle_report, rank)
                child.more_tags = self.tags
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
            scratch_directory=str(self.host.run_directory or ""),
            backend=remedies.backend(plan.replicas[self.index]),
            cpu_isa=remedies.cpu_isa(plan),
            cache_scale=remedies.cache_scale,
            environment=remedies.nccl_environment(),
            remote_access=self.host.node.remote_access if self.host.node else None,
        )
        own_plan = assignment.plan  # a copy
        own_plan.cuda_graphs = remedies.cuda_graphs(plan)
        own_plan.replicas[self.index].triton = remedies.triton(plan.replicas[self.index])
        own_plan.replicas[self.index].devices[:] = self.placement.devices
        return assignment

    def _handle_report(self, rank: int, report: Report) -> None:
        if report.HasField("step_memory"):
            self._step_memory[rank] = report.step_memory
        else:
            self._listening.CopyFrom(report.listening)

    def _handle_failure(self, finding: Finding, incident: Incident) -> None:
        gpu_health = self.host.devices.health(self.placement.generation)
        incident.evidence.extend(gpu_health.evidence(self.placement.devices))
        is_long_after_preflight = self.generation.has_served or self.generation.config.model.load == "demand"
        if incident.cause == Cause.WEIGHTS_CHANGED and is_long_after_preflight and not self.host.node:
            self._make_way_for_new_weights(incident)
            return
        evidence = self._evidence(finding, incident)._replace(
            had_requests=self.ready and bool(self.children[0].progress.busy),
            assignment=finding.culprit.assignment,
            card_is_retired=self.host.devices.has_retired_gpu(self.placement),
            operators_variables=set(os.environ),
        )
        crash = secrets.randbits(64)  # unique in a cluster too
        verdict = self.generation.remedies.judge(crash, evidence)
        if self.ready:  # a later failed start must not change what the router hears about this loss
            self._latest_loss = Route(
                requests_suspected=verdict.requests_suspected, crash=crash, remedy_remains=verdict.rung is not None
            )
        self._restart_or_give_up(incident, verdict)
        self.generation.repack_files.discard_if_suspect(incident, self.state.failures)

    def _make_way_for_new_weights(self, incident: Incident) -> None:
        self.stop()
        self.state = restart_policy.State()
        self._latest_loss = Route()
        self.weights_changed = True
        incident.action = "loading the new weights, as by a reload"
        self._record(incident)


def _remedied_settings(assignment: Assignment) -> tuple[object, ...]:
    choices = (assignment.backend, assignment.plan.cuda_graphs, assignment.cpu_isa, assignment.cache_scale)
    return *choices, dict(assignment.environment)
