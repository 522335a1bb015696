"""The children that are not shards: the preflight job, the router and the GPU monitor."""

from collections.abc import Callable
from dataclasses import replace

from launcher.supervisor import policy
from launcher.supervisor.inquest import Finding
from launcher.supervisor.unit import Context, Unit
from shard_proto.child import EXIT_TEMPORARY
from shard_proto.v1.control_pb2 import Checked, Order, Plan, Report, Setup, View
from shard_proto.v1.inference_pb2 import Incident


class Preflight(Unit):
    role = "preflight"

    def __init__(self, context: Context, setup: Setup) -> None:
        super().__init__(context)
        self._setup = setup
        self.result: Checked | None = None

    def poll(self, *, may_start: bool = True) -> None:
        for child in self.children:
            child.read_reports()  # its exit is no failure if its result came first
        if self.result is None:
            super().poll(may_start=may_start)
        else:
            self.tell(policy.BecameReady())
            self.stop()

    def _launch(self) -> None:
        self.children.append(child := self.context.family.spawn(self.role, "launcher.preflight.job:main"))
        child.on_report = self._receive
        child.send(Order(setup=self._setup))

    def _receive(self, report: Report) -> None:
        if report.HasField("checked"):
            self.result = report.checked

    def _assess(self, finding: Finding, incident: Incident) -> policy.Failed:
        failed = super()._assess(finding, incident)
        # A download resumes, but a driver that hangs once will hang again, and so will a bug.
        futile = incident.cause == "exception" or (incident.cause, incident.phase) == ("stalled", "probing")
        return replace(failed, exit_code=EXIT_TEMPORARY) if futile and not finding.stopped else failed


class Router(Unit):
    role = "router"

    def __init__(self, context: Context, setup: Setup, listener: int, on_report: Callable[[Report], None]) -> None:
        super().__init__(context)
        self._setup, self._listener, self._on_report = setup, listener, on_report
        self._sent_plan = False
        self._sent_view: View | None = None

    def _launch(self) -> None:
        child = self.context.family.spawn(self.role, "launcher.router.main:main", listener=self._listener)
        self.children.append(child)
        child.on_report = self._on_report
        child.send(Order(setup=self._setup))
        self._sent_plan, self._sent_view = False, None

    def inform(self, plan: Plan | None, view: View) -> None:
        for child in self.children:
            if plan is not None and not self._sent_plan:
                self._sent_plan = True
                child.send(Order(plan=plan))
            # A router that is not reading gets only the latest view, once it does.
            if view != self._sent_view and not child.channel.backlog:
                self._sent_view = view
                child.send(Order(view=view))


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
