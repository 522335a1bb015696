"""The deployment that serves and, during a reload, the one that is coming or going."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

import structlog

from launcher.config import Config
from launcher.errors import StartError
from launcher.supervisor.generations.generation import Deployment
from launcher.supervisor.generations.reload import Reload
from launcher.supervisor.units.base import Context, Unit
from launcher.supervisor.units.services import Router
from launcher.supervisor.units.spares import Spares
from launcher.supervisor.units.workers import Workers
from shard_proto.v1.control_pb2 import Report

_REFILL_AFTER = 0.5  # importing torch takes a core, which the first or resumed requests need more
_MOST_STARTED_EARLY = 8


class Generations:
    def __init__(self, context: Context, run: Path) -> None:
        self._context, self._run, self.latest = context, run, 1
        self.spares = Spares(context, lambda: self.current.remedies.environment())
        self.current: Deployment = Deployment(context, context.config, self.latest, run, self.spares)
        self.workers = Workers()
        self.reload: Reload | None = None
        self.reload_wanted = False
        self.outcomes: Counter[str] = Counter()

    @property
    def all(self) -> list[Deployment]:
        other = self.reload.other if self.reload else None
        return [self.current, other] if other else [self.current]

    @property
    def units(self) -> list[Unit]:
        return [*(unit for deployment in self.all for unit in deployment.units), *self.spares.slots, *self.workers.all]

    @property
    def reloading(self) -> bool:
        return self.reload is not None and not self.reload.over

    @property
    def error(self) -> StartError | None:
        """A reload that is under way may yet save a server whose replicas have all failed."""
        if self.reload and self.reload.state in ("checking", "starting"):
            return None
        return self.current.error or (self.workers.error() if self.has_nothing_left else None)

    @property
    def has_nothing_left(self) -> bool:
        if self.current.config.model.id or self.reloading or not self.current.workers:
            return False
        return self.workers.settled(self.current.workers) and not self.workers.any_ready

    @property
    def serves(self) -> bool:
        if self.current.config.model.id:
            return any(replica.ready for replica in self.current.replicas)
        return self.workers.settled(self.current.workers) and self.workers.any_ready

    def start_early(self) -> None:
        """The first shards import torch while preflight runs."""
        shards = self._context.config.shards
        replicas, ranks = (1 if each == "auto" else each for each in (shards.replicas, shards.tensor_parallel))
        if self._context.config.has_local_shards:
            self.spares.poll(min(replicas * ranks, _MOST_STARTED_EARLY), refill=True)

    def poll(self, *, stopping: bool) -> None:
        plan, config = self.current.plan, self.current.config
        refill = self.current.settled_for(_REFILL_AFTER) and not stopping
        wanted = config.supervisor.spares * len(plan.replicas[0].devices) if plan and not plan.bundle else 0
        self.spares.poll(wanted, refill=refill, preload=plan.preload if plan else "")
        for deployment in self.all:
            deployment.poll(stopping=stopping)
            deployment.context.has_served |= any(replica.ready for replica in deployment.replicas)
        leading = (
            self.reload.new if self.reload and self.reload.new and self.reload.state == "starting" else self.current
        )
        self.workers.poll(leading.context, leading.workers, stopping=stopping)

    def poll_reload(self, reread: Callable[[], Config], router: Router, *, stopping: bool) -> None:
        """One at a time: a signal that comes during a start or a reload is acted on after it."""
        if self.reload_wanted and self._context.has_served and not (self.reloading or stopping):
            structlog.get_logger().info("reloading")
            self.reload_wanted, self.reload = False, Reload(self.current, reread, self._deploy, router, self.workers)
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
        kind = report.WhichOneof("kind")
        for named in report.blame.replicas if kind == "blame" else [getattr(report, str(kind))]:
            for deployment in self.all:
                if deployment.number == named.generation:
                    deployment.replicas[named.index].hear_router(report)

    def _deploy(self, config: Config) -> Deployment:
        self.latest += 1
        return Deployment(self._context, config, self.latest, self._run, self.spares, self.current.checked)
