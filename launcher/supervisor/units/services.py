"""The children that are not shards: the preflight job, the router and the GPU monitor."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from launcher.config import Config
from launcher.supervisor.incidents.detector import Finding
from launcher.supervisor.recovery import restart_policy
from launcher.supervisor.units.base import Context, Unit
from shard_proto.child import EXIT_TEMPORARY
from shard_proto.v1.control_pb2 import Intake, Order, Plan, PreflightResult, Report, RouterGenerations, Setup, View
from shard_proto.v1.inference_pb2 import Incident


class Preflight(Unit):
    role = "preflight"

    def __init__(self, context: Context, setup: Setup) -> None:
        super().__init__(context)
        self._setup = setup
        self.result: PreflightResult | None = None

    def poll(self, *, may_start: bool = True) -> None:
        for child in self.children:
            child.read_reports()  # its exit is no failure if its result came first
        if self.result is None:
            super().poll(may_start=may_start)
        else:
            self.tell(restart_policy.BecameReady())
            self.stop()

    def _launch(self) -> None:
        self.children.append(child := self.context.family.spawn(self.role, "launcher.preflight.main:main"))
        child.on_report = self._receive
        child.send(Order(setup=self._setup))

    def _receive(self, report: Report) -> None:
        if report.HasField("checked"):
            self.result = report.checked

    def _assess(self, finding: Finding, incident: Incident) -> restart_policy.Failed:
        failed = super()._assess(finding, incident)
        # A download resumes, but a driver that hangs once will hang again, and so will a bug.
        futile = incident.cause == "exception" or (incident.cause, incident.phase) == ("stalled", "probing")
        return replace(failed, exit_code=EXIT_TEMPORARY) if futile and not finding.stopped else failed


class Router(Unit):
    role = "router"

    def __init__(self, context: Context, setup: Setup, listener: int, on_report: Callable[[Report], None]) -> None:
        super().__init__(context)
        self._setup, self._listener, self._on_report = setup, listener, on_report
        self.intake = Intake(serial=1, generation=1)
        self._router_generations = RouterGenerations()
        self._sent_plans: set[int] = set()
        self._sent_view: View | None = None

    def admit(self, generation: int) -> None:
        if generation != self.intake.generation:
            self.intake = Intake(serial=self.intake.serial + 1, generation=generation)

    def has_loaded(self, generation: int) -> bool:
        return generation in self._router_generations.loaded

    def is_done_with(self, generation: int) -> bool:
        return (
            self._router_generations.serial == self.intake.serial and generation not in self._router_generations.in_use
        )

    def configure(self, config: Config) -> None:
        self._setup.config_json = config.model_dump_json()
        for child in self.children:
            child.send(Order(setup=self._setup))

    def inform(self, plans: Sequence[Plan], view: View) -> None:
        for child in self.children:
            for plan in plans:
                if plan.generation not in self._sent_plans:
                    self._sent_plans.add(plan.generation)
                    child.send(Order(plan=plan))
            # A router that is not reading gets only the latest view, once it does.
            if view != self._sent_view and not child.channel.backlog:
                self._sent_view = view
                child.send(Order(view=view))

    def _launch(self) -> None:
        self._router_generations, self._sent_plans, self._sent_view = RouterGenerations(), set(), None
        child = self.context.family.spawn(self.role, "launcher.router.main:main", listener=self._listener)
        self.children.append(child)
        child.on_report = self._hear
        child.send(Order(setup=self._setup))

    def _hear(self, report: Report) -> None:
        if report.HasField("router_generations"):
            self._router_generations = report.router_generations
        else:
            self._on_report(report)


class Monitor(Unit):
    role = "monitor"
    gives_up = False  # shards serve without it

    def __init__(self, context: Context, plan: Plan) -> None:
        super().__init__(context)
        self._plan = plan

    def _launch(self) -> None:
        self.children.append(child := self.context.family.spawn(self.role, "launcher.host.monitor:main"))
        child.on_report = self.context.gpus.hear
        child.send(Order(plan=self._plan))
