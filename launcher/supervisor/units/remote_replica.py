"""A replica on a cluster's node. Here it is one child, its placer, whose end gives its place back to Ray."""

from collections.abc import Sequence

from launcher.supervisor.incidents.detector import Finding
from launcher.supervisor.processes.child import ignore_report
from launcher.supervisor.recovery.allocator import Placement
from launcher.supervisor.recovery.gpu_health import GpuHealth
from launcher.supervisor.recovery.judge import is_cluster_outage
from launcher.supervisor.units.host import Host
from launcher.supervisor.units.replica import GenerationState, Replica
from shard_proto.causes import Cause
from shard_proto.v1.control_pb2 import Failure, NodeView, Order, Report, Route, Setup
from shard_proto.v1.inference_pb2 import Incident, Remedy, ReplicaStatus


class RemoteReplica(Replica):
    role = "placer"

    def __init__(self, host: Host, generation: GenerationState, index: int, placement: Placement) -> None:
        super().__init__(host, generation, index, placement)
        self._gpu_health: GpuHealth = host.devices.health(placement.generation)
        self._node = NodeView()  # the latest word from its node; empty while it has none
        self._restarts_on_earlier_nodes = 0
        self._unplaced_since: float | None = None  # runs on through restarts of the placer, until a node answers

    @property
    def ready(self) -> bool:
        return super().ready and bool(self._node.route.endpoint)

    @property
    def waits_for_room(self) -> bool:
        if self._unplaced_since is None:
            return False
        return self.host.now - self._unplaced_since > self.generation.config.cluster.node_timeout

    @property
    def settled(self) -> bool:
        return super().settled or self.waits_for_room

    @property
    def restarts(self) -> int:
        return super().restarts + self._restarts_on_earlier_nodes + self._node.replica.restarts

    @property
    def route(self) -> Route:
        return self._node.route

    @property
    def remedies(self) -> Sequence[Remedy]:
        return self._node.remedies

    @property
    def status(self) -> ReplicaStatus:
        status = super().status
        status.node = self._node.replica.node
        status.shards.extend(self._node.replica.shards)
        return status

    @property
    def details(self) -> list[str]:
        return [self._node.detail] if self._node.detail else super().details

    def move_to(self, generation: GenerationState, placement: Placement) -> None:
        super().move_to(generation, placement)
        self._gpu_health = self.host.devices.health(placement.generation)

    def handle_router_report(self, report: Report) -> None:
        super().handle_router_report(report)
        for placer in self.children:
            if not report.HasField("unreachable"):
                placer.send(Order(from_router=report))
            elif self.ready:
                placer.failure = Failure(cause=Cause.UNREACHABLE, summary=f"no link to {self._node.route.endpoint}")

    def suspend(self) -> None:
        super().suspend()
        self._unplaced_since = None

    def stop(self) -> None:
        for placer in self.children:
            placer.on_report = ignore_report
        super().stop()
        for gpu in self._node.gpus:
            self._gpu_health.samples.pop(gpu.uuid, None)
        self._restarts_on_earlier_nodes += self._node.replica.restarts
        self._node = NodeView()

    def _launch(self) -> None:
        if self._unplaced_since is None:
            self._unplaced_since = self.host.now
        placer = self.host.children.start(self.role, "launcher.cluster.placer:main")
        self.children.append(placer)
        placer.on_report = self._handle_node_report
        placer.more_tags = self.tags
        config_json = self.generation.config.without_keys().model_dump_json()
        placer.send(Order(setup=Setup(config_json=config_json, link_secret=self.host.link_secret, replica=self.id)))
        placer.send(Order(plan=self.generation.plan))

    def _handle_node_report(self, report: Report) -> None:
        node = report.node
        self._node = node
        self._unplaced_since = None
        (placer,) = self.children
        placer.more_tags["node"] = node.replica.node
        if node.route.endpoint:
            placer.ready = True
        for gpu in node.gpus:
            self._gpu_health.samples[gpu.uuid] = gpu
        for incident in node.incidents:
            incident.node = node.replica.node
            incident.replica = self.id
            self._record(incident)

    def _handle_failure(self, finding: Finding, incident: Incident) -> None:
        # A node can be away for hours, and must find its replica still waiting.
        self.gives_up = not (self.generation.has_served and is_cluster_outage(incident))
        super()._handle_failure(finding, incident)
