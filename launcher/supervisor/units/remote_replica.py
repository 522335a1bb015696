"""A replica on a cluster's node. Here it is one child, its placer, whose end gives its place back to Ray."""

from collections.abc import Sequence

from launcher.supervisor.incidents.detector import Finding
from launcher.supervisor.recovery import restart_policy
from launcher.supervisor.units.base import Context
from launcher.supervisor.units.replica import Replica
from shard_proto.v1.control_pb2 import Failure, NodeView, Order, Plan, ReplicaId, Report, Route, Setup
from shard_proto.v1.inference_pb2 import Incident, Remedy, ReplicaStatus

_OF_THE_CLUSTER = ("unplaced", "node_lost", "unreachable")


class RemoteReplica(Replica):
    role = "placer"

    def __init__(self, context: Context, index: int, plan: Plan) -> None:
        super().__init__(context, index, plan)
        self._node, self._earlier_restarts = NodeView(), 0
        self._placeless_since: float | None = None

    @property
    def ready(self) -> bool:
        return super().ready and bool(self._node.route.endpoint)

    @property
    def waits_for_room(self) -> bool:
        since = self._placeless_since
        return since is not None and self.context.now - since > self.context.config.cluster.node_timeout

    @property
    def settled(self) -> bool:
        return super().settled or self.waits_for_room

    @property
    def restarts(self) -> int:
        return super().restarts + self._earlier_restarts + self._node.replica.restarts

    @property
    def route(self) -> Route:
        route = Route()
        route.CopyFrom(self._node.route)
        route.replica.CopyFrom(ReplicaId(generation=self._plan.generation, index=self.index))
        return route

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

    def hear_router(self, report: Report) -> None:
        super().hear_router(report)
        for child in self.children:
            if not report.HasField("unreachable"):
                child.send(Order(from_router=report))
            elif self.ready:
                child.failure = Failure(cause="unreachable", summary=f"no link to {self._node.route.endpoint}")

    def hold(self) -> None:
        super().hold()
        self._placeless_since = None

    def stop(self) -> None:
        for child in self.children:
            child.on_report = lambda _: None
        super().stop()
        for gpu in self._node.gpus:
            self.context.gpus.samples.pop(gpu.uuid, None)
        self._earlier_restarts, self._node = self._earlier_restarts + self._node.replica.restarts, NodeView()

    def _launch(self) -> None:
        context = self.context
        self._placeless_since = self._placeless_since or context.now
        self.children.append(child := context.family.spawn(self.role, "launcher.cluster.placer:main"))
        child.on_report, child.more_tags = self._hear, {"replica": self.index}
        setup = Setup(config_json=context.config.model_dump_json(), link_secret=context.link_secret, replica=self.index)
        child.send(Order(setup=setup))
        child.send(Order(plan=self._plan))

    def _hear(self, report: Report) -> None:
        self._node, child = report.node, self.children[0]
        child.more_tags["node"] = self._node.replica.node
        child.ready |= bool(self._node.route.endpoint)
        self._placeless_since = None
        self.context.gpus.samples |= {gpu.uuid: gpu for gpu in self._node.gpus}
        for incident in self._node.incidents:
            incident.node, incident.replica = self._node.replica.node, self.index
            self.last_incident = incident
            self.context.ledger.record(incident)

    def _assess(self, finding: Finding, incident: Incident) -> restart_policy.Failed:
        # A node can be away for hours, and must find its replica still waiting.
        self.gives_up = not (self.context.has_served and incident.cause in _OF_THE_CLUSTER)
        return super()._assess(finding, incident)
