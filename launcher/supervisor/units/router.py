"""The router as the supervisor sees it: a child that is told the plans and the view, and says what it still uses."""

from collections.abc import Callable, Sequence

from launcher.config import Config
from launcher.supervisor.incidents.detector import Finding
from launcher.supervisor.recovery import restart_policy
from launcher.supervisor.recovery.judge import Judgement, judge_failure
from launcher.supervisor.units.base import Unit
from launcher.supervisor.units.host import Host
from shard_proto.progress import Phase
from shard_proto.v1.control_pb2 import Intake, Order, Plan, Report, RouterGenerations, Setup, View
from shard_proto.v1.inference_pb2 import Incident

_NO_GENERATION = 0


class RouterUnit(Unit):
    role = "router"

    def __init__(
        self, host: Host, listener: int, grpc_address: str, on_replica_report: Callable[[Report], None]
    ) -> None:
        super().__init__(host)
        self.intake = Intake(serial=1, generation=1)  # outlives any one router
        self._listener = listener
        self._on_replica_report = on_replica_report
        self._setup = Setup(
            config_json=host.config.model_dump_json(), grpc_address=grpc_address, link_secret=host.link_secret
        )
        self._server_has_served = False

        # What the current process has been told and has answered. Each start begins with none of it.
        self._sent_plans: set[int] = set()
        self._sent_view: View | None = None
        self._reported = RouterGenerations()

    @property
    def pid(self) -> int | None:
        return self.children[0].process.pid if self.children else None

    @property
    def cannot_have_clients(self) -> bool:
        """Whether it has exited cleanly, or is not listening."""
        for child in self.children:
            is_listening = child.phase in (Phase.WAITING, Phase.SERVING)
            end = child.process.exit
            exited_cleanly = end is not None and end.code == 0
            if is_listening and not exited_cleanly:
                return False
        return True

    @property
    def intake_paused(self) -> bool:
        return self.intake.generation == _NO_GENERATION

    def set_intake(self, generation: int) -> None:
        """Has new requests go to this generation."""
        if generation != self.intake.generation:
            self.intake = Intake(serial=self.intake.serial + 1, generation=generation)

    def pause_intake(self) -> None:
        """Has new requests wait."""
        self.set_intake(_NO_GENERATION)

    def has_loaded(self, generation: int) -> bool:
        return generation in self._reported.loaded

    def is_done_with(self, generation: int) -> bool:
        """Whether it has no request for this generation, and can get none."""
        follows_intake = self._reported.serial == self.intake.serial
        return follows_intake and generation not in self._reported.in_use

    def configure(self, config: Config) -> None:
        self._setup.config_json = config.model_dump_json()
        for child in self.children:
            child.send(Order(setup=self._setup))

    def inform(self, plans: Sequence[Plan], view: View) -> None:
        self._server_has_served = view.has_served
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
        self._sent_plans = set()
        self._sent_view = None
        self._reported = RouterGenerations()
        child = self.host.children.start(self.role, "launcher.router.main:main", listener=self._listener)
        self.children.append(child)
        child.on_report = self._handle_report
        child.send(Order(setup=self._setup))

    def _handle_report(self, report: Report) -> None:
        if report.HasField("router_generations"):
            self._reported = report.router_generations
            return
        self._on_replica_report(report)
        if report.HasField("request_finished"):
            self.tell_policy(restart_policy.FinishedRequest())

    def _judge_failure(self, finding: Finding, incident: Incident) -> Judgement:
        return judge_failure(finding, incident, has_worked=self._server_has_served)
