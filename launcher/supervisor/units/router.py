"""The router as the supervisor sees it: a child that is told the plans and the view, and says what it still uses."""

from collections.abc import Callable, Sequence

from launcher.config import Config
from launcher.supervisor.connections import HeldConnections
from launcher.supervisor.incidents.detector import Finding
from launcher.supervisor.ports import Ports
from launcher.supervisor.processes import open_files
from launcher.supervisor.processes.memory_file import MemoryFile
from launcher.supervisor.recovery import restart_policy
from launcher.supervisor.recovery.judge import judge
from launcher.supervisor.units.base import Unit
from launcher.supervisor.units.host import Host
from launcher.supervisor.units.router_use import RouterUse
from shard_proto.progress import Phase
from shard_proto.v1.control_pb2 import (
    Destination,
    Intake,
    Order,
    Plan,
    Report,
    RouterGenerations,
    RouterResources,
    Setup,
    View,
)
from shard_proto.v1.inference_pb2 import Incident


class RouterUnit(Unit):
    role = "router"

    def __init__(self, host: Host, ports: Ports, helper_address: str, on_report: Callable[[Report], None]) -> None:
        super().__init__(host)
        self._on_report = on_report  # for those about replicas, and for commands

        # These outlive any one router.
        limits = open_files.connection_limits(host.config.server.max_connections, open_files.raise_limit().raised)
        self.intake = Intake(serial=1)
        self._is_refusing = False
        self.connections = HeldConnections(host.reactor, ports.http, limits.http)
        resources = RouterResources(
            journal_file=MemoryFile.create("journal").path,
            counters_file=MemoryFile.create("counters").path,
            helper_address=helper_address,
            max_http_connections=limits.http,
            max_grpc_connections=limits.grpc,
        )
        self._setup = Setup(
            config_json=host.config.model_dump_json(),
            grpc_address=ports.address(ports.grpc_port),
            link_secret=host.link_secret,
            router=resources,
        )
        self._server_has_served = False

        # What the current process has been told and has answered. Each start begins with none of it.
        self._sent_plans: set[int] = set()
        self._sent_view: View | None = None
        self._reported = RouterGenerations()

    @property
    def settled(self) -> bool:
        return super().settled and not self.connections.has_backlog

    @property
    def cannot_have_clients(self) -> bool:
        """Whether it has exited cleanly, or neither listens nor has connections to go on with."""
        for child in self.children:
            end = child.process.exit
            if end is not None and end.code == 0:
                return True
            if child.phase in (Phase.WAITING, Phase.SERVING):
                return False
        return self.error is not None or not self.connections

    @property
    def _has_worked(self) -> bool:
        return self._server_has_served

    @property
    def use(self) -> RouterUse:
        return RouterUse(self._reported, follows_intake=self._reported.serial == self.intake.serial)

    def set_intake(self, destinations: Sequence[Destination], *, refusing: bool) -> None:
        """Says where new requests go, or that all are refused."""
        if list(self.intake.destinations) != destinations or refusing != self._is_refusing:
            self.intake = Intake(serial=self.intake.serial + 1, destinations=destinations)
            self._is_refusing = refusing

    def configure(self, config: Config) -> None:
        self._setup.config_json = config.model_dump_json()
        for child in self.children:
            child.send(Order(setup=self._setup))

    def inform(self, plans: Sequence[Plan], view: View) -> None:
        self._server_has_served = view.has_served
        self._sent_plans.intersection_update(plan.generation for plan in plans)
        for child in self.children:
            for plan in plans:
                if plan.generation not in self._sent_plans:
                    self._sent_plans.add(plan.generation)
                    child.send(Order(plan=plan))
            # A router that is not reading gets only the latest view, once it does.
            if view != self._sent_view and not child.channel.backlog:
                self._sent_view = view
                child.send(Order(view=view))

    def poll(self, *, may_start: bool = True) -> None:
        super().poll(may_start=may_start)
        self.connections.poll()

    def stop(self) -> None:
        super().stop()
        self.connections.close_handover()

    def _launch(self) -> None:
        self._sent_plans = set()
        self._sent_view = None
        self._reported = RouterGenerations()
        with self.connections.open_handover() as handover:
            child = self.host.children.start(self.role, "launcher.router.main:main", own_socket=handover.fileno())
        self.children.append(child)
        child.on_report = self._handle_report
        child.send(Order(setup=self._setup))

    def _handle_report(self, report: Report) -> None:
        if report.HasField("router_generations"):
            self._reported = report.router_generations
            return
        self._on_report(report)
        if report.HasField("request_finished"):
            self.tell_policy(restart_policy.FinishedRequest())

    def _handle_failure(self, finding: Finding, incident: Incident) -> None:
        evidence = self._evidence(finding, incident)._replace(had_requests=bool(self.connections))
        verdict = judge(evidence)
        self._setup.router.predecessor_crashed = verdict.requests_suspected
        self._restart_or_give_up(incident, verdict._replace(requests_suspected=False))
