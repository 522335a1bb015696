"""The deployment that serves and, during a reload, the one that is coming or going."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

import structlog

from launcher.config import Config
from launcher.errors import StartError
from launcher.supervisor import policy
from launcher.supervisor.deployment import Deployment
from launcher.supervisor.reload import Reload
from launcher.supervisor.services import Router
from launcher.supervisor.spares import Spares
from launcher.supervisor.unit import Context, Unit
from shard_proto.v1.control_pb2 import Report

_REFILL_AFTER = 0.5  # importing torch takes a core, which the first or resumed requests need more
_MOST_STARTED_EARLY = 8


class Generations:
    def __init__(self, context: Context, run: Path) -> None:
        self._context, self._run, self.latest = context, run, 1
        self.spares = Spares(context, lambda: self.current.remedies.environment())
        self.current: Deployment = Deployment(context, context.config, self.latest, run, self.spares)
        self.reload: Reload | None = None
        self.reload_wanted = False
        self.outcomes: Counter[str] = Counter()

    @property
    def all(self) -> list[Deployment]:
        other = self.reload.other if self.reload else None
        return [self.current, other] if other else [self.current]

    @property
    def units(self) -> list[Unit]:
        return [*(unit for deployment in self.all for unit in deployment.units), *self.spares.slots]

    @property
    def reloading(self) -> bool:
        return self.reload is not None and not self.reload.over

    @property
    def error(self) -> StartError | None:
        """A reload that is under way may yet save a server whose replicas have all failed."""
        return None if self.reload and self.reload.state in ("checking", "starting") else self.current.error

    def start_early(self) -> None:
        """The first shards import torch while preflight runs."""
        shards = self._context.config.shards
        replicas, ranks = (1 if each == "auto" else each for each in (shards.replicas, shards.tensor_parallel))
        self.spares.poll(min(replicas * ranks, _MOST_STARTED_EARLY), refill=True)

    def poll(self, *, stopping: bool) -> None:
        plan, config = self.current.plan, self.current.config
        refill = self.current.settled_for(_REFILL_AFTER) and not stopping
        wanted = config.supervisor.spares * len(plan.replicas[0].devices) if plan else 0
        self.spares.poll(wanted, refill=refill, preload=plan.preload if plan else "")
        for deployment in self.all:
            deployment.poll(stopping=stopping)
            deployment.context.has_served |= any(replica.ready for replica in deployment.replicas)

    def poll_reload(self, reread: Callable[[], Config], router: Router, *, stopping: bool) -> None:
        """One at a time: a signal that comes during a start or a reload is acted on after it."""
        if self.reload_wanted and self._context.has_served and not (self.reloading or stopping):
            structlog.get_logger().info("reloading")
            self.reload_wanted, self.reload = False, Reload(self.current, reread, self._deploy, router)
        if not self.reload or self.reload.over:
            return
        before = self.reload.state
        if stopping and before in ("checking", "starting"):
            self.reload.fail("the server is stopping")
        else:
            self.reload.poll()
        self.current = self.reload.serving
        if before != self.reload.state in ("done", "failed"):
            self.outcomes[self.reload.state] += 1

    def hear_router(self, report: Report) -> None:
        finished = report.HasField("request_finished")
        for named in [report.request_finished] if finished else report.conviction.replicas:
            for deployment in self.all:
                if deployment.number == named.generation:
                    deployment.replicas[named.index].tell(policy.FinishedRequest() if finished else policy.Excused())

    def _deploy(self, config: Config) -> Deployment:
        self.latest += 1
        return Deployment(self._context, config, self.latest, self._run, self.spares, self.current.checked)
