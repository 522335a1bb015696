"""The job that looks at the hardware, fetches the model and makes the plan. It is retried until it has a result."""

from launcher.config.schema import Config, SupervisorConfig
from launcher.supervisor.incidents.detector import Finding
from launcher.supervisor.recovery import restart_policy
from launcher.supervisor.units.base import Unit
from launcher.supervisor.units.host import Host
from shard_proto.v1.control_pb2 import Order, PreflightResult, Report, Setup
from shard_proto.v1.inference_pb2 import Incident


class Preflight(Unit):
    role = "preflight"

    def __init__(self, host: Host, limits: SupervisorConfig, setup: Setup) -> None:
        super().__init__(host)
        self.result: PreflightResult | None = None
        self._limits = limits
        self._setup = setup
        self._inspecting = ""  # the model that it works on, if it has several
        self._has_failed_on: set[str] = set()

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
        self._inspecting = ""
        child = self.host.children.start(self.role, "launcher.preflight.main:main")
        self.children.append(child)
        child.on_report = self._handle_report
        child.send(Order(setup=self._setup))

    def _handle_report(self, report: Report) -> None:
        if report.HasField("preflight_result"):
            self.result = report.preflight_result
        elif report.HasField("inspecting"):
            self._inspecting = report.inspecting

    def _handle_failure(self, finding: Finding, incident: Incident) -> None:
        """A model that ends it twice is left out, so that the others can start."""
        model = self._inspecting
        if not model or not Config.model_validate_json(self._setup.config_json).serves_several:
            super()._handle_failure(finding, incident)
            return
        self.stop()
        self.state = restart_policy.State()
        incident.model = model
        incident.action = "restarted"
        if model in self._has_failed_on:
            self._setup.hopeless_models[model] = f"{incident.summary}. {incident.advice}"
            incident.action += f" without {model}"
        self._has_failed_on.add(model)
        self._record(incident)
