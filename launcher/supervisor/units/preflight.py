"""The job that looks at the hardware, fetches the model and makes the plan. It is retried until it has a result."""

from launcher.config.schema import SupervisorConfig
from launcher.supervisor.recovery import restart_policy
from launcher.supervisor.units.base import Unit
from launcher.supervisor.units.host import Host
from shard_proto.v1.control_pb2 import Order, PreflightResult, Report, Setup


class Preflight(Unit):
    role = "preflight"

    def __init__(self, host: Host, limits: SupervisorConfig, setup: Setup) -> None:
        super().__init__(host)
        self.result: PreflightResult | None = None
        self._limits = limits
        self._setup = setup

    @property
    def limits(self) -> SupervisorConfig:
        return self._limits

    def poll(self, *, may_start: bool = True) -> None:
        for child in self.children:
            child.read_reports()  # its exit is no failure if its result came first
        if self.result is None:
            super().poll(may_start=may_start)
        else:
            self.tell_policy(restart_policy.BecameReady())
            self.stop()

    def _launch(self) -> None:
        child = self.host.children.start(self.role, "launcher.preflight.main:main")
        self.children.append(child)
        child.on_report = self._handle_report
        child.send(Order(setup=self._setup))

    def _handle_report(self, report: Report) -> None:
        if report.HasField("preflight_result"):
            self.result = report.preflight_result
