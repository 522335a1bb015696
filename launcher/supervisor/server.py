"""The reconcile loop: it compares what runs with what should, until the server stops."""

import os
import signal
import time
from pathlib import Path

import structlog

from launcher.errors import StartError
from launcher.supervisor import policy, status
from launcher.supervisor.narrator import Narrator, announce_plan, announce_ready
from launcher.supervisor.ports import Ports
from launcher.supervisor.remedies import Remedies
from launcher.supervisor.replica import Replica
from launcher.supervisor.services import Monitor, Preflight, Router
from launcher.supervisor.shutdown import Shutdown
from launcher.supervisor.spares import Spares
from launcher.supervisor.unit import Context, Unit
from shard_proto import VERSION
from shard_proto.child import EXIT_TEMPORARY
from shard_proto.progress import IDLE_TICK, Phase
from shard_proto.v1.control_pb2 import IncidentCount, Plan, Report, Setup, View
from shard_proto.v1.inference_pb2 import Status

BUSY_TICK = 0.025
_REFILL_AFTER = 0.5  # importing torch takes a core, which the first or resumed requests need more
_SAME_SIGNAL = 0.05  # Ctrl-C under make or a shell wrapper can arrive twice


class Server:
    def __init__(self, context: Context, run: Path, narrator: Narrator) -> None:
        self._context, self._run, self._narrator = context, run, narrator
        self._config, self._log, self._began = context.config, structlog.get_logger(), time.monotonic()
        self._ports = Ports(context.config.server)
        setup = Setup(
            config_json=context.config.model_dump_json(),
            run_directory=str(run),
            grpc_address=self._ports.address(self._ports.grpc_port),
        )
        self._remedies = Remedies(context.config)
        self._spares = Spares(context, self._remedies.environment)
        self._preflight = Preflight(context, setup)
        self._router = Router(context, setup, self._ports.http.fileno(), self._hear_router)
        self._plan: Plan | None = None
        self._replicas: list[Replica] = []
        self._monitors: list[Monitor] = []
        self._shutdown: Shutdown | None = None
        self._signalled_at = 0.0
        self._announced = False

    def run(self) -> None:
        """Returns after a requested stop, raises StartError after a failure. The caller ends what is left."""
        context, ports, shards = self._context, self._ports, self._config.shards
        self._log.info(
            "starting", version=VERSION, pid=os.getpid(), http_port=ports.http_port, grpc_port=ports.grpc_port
        )
        # The first shards import torch while preflight runs.
        counts = [1 if count == "auto" else count for count in (shards.replicas, shards.tensor_parallel)]
        self._spares.poll(min(counts[0] * counts[1], 8), refill=True)
        while not self._stopped():
            self._reconcile()
            settled = not self._shutdown and all(unit.settled for unit in self._units)
            context.family.reactor.turn(IDLE_TICK if settled else BUSY_TICK)
            context.family.observe()
            context.oom.observe(context.now)
            self._take_signals()
        if self._shutdown and self._shutdown.error:
            raise self._shutdown.error

    @property
    def _units(self) -> list[Unit]:
        return [self._preflight, self._router, *self._monitors, *self._replicas, *self._spares.slots]

    def _reconcile(self) -> None:
        context, shutdown, had_router = self._context, self._shutdown, self._router.ready
        self._preflight.poll(may_start=not shutdown)
        self._router.poll(may_start=not shutdown)
        if self._plan is None and self._preflight.result and not shutdown:
            self._adopt_plan()
        for monitor in self._monitors:
            monitor.poll()
        self._poll_spares()
        for replica in self._replicas:  # also during a drain, whose streams must finish
            self._poll_replica(replica)
        context.has_served |= self._router.ready and any(replica.ready for replica in self._replicas)

        errors = [self._preflight.error, self._router.error]
        if shutdown and had_router and not self._router.children and self._router.last_incident:
            errors.append(
                StartError(f"{self._router.last_incident.summary} during the drain", exit_code=EXIT_TEMPORARY)
            )
        if self._replicas and all(replica.error for replica in self._replicas):
            errors.append(max(self._replicas, key=lambda replica: replica.state.since).error)
        if (error := next(filter(None, errors), None)) and not (shutdown and shutdown.error):
            self._shutdown = Shutdown.at_once(context.now, error)
        self._router.inform(self._plan, self._view())
        units = [unit for unit in self._units if not context.has_served or unit.role != "spare"]
        self._narrator.follow([child for unit in units for child in unit.children], context.now)
        if self._plan and context.has_served and not (self._announced or self._shutdown) and self._replicas_settled(0):
            self._announced = True
            announce_ready(self._plan, self._ports, time.monotonic() - self._began)

    def _adopt_plan(self) -> None:
        assert self._preflight.result is not None
        checked = self._preflight.result
        if checked.problems:
            self._preflight.error = StartError(*checked.problems, exit_code=checked.exit_code)
            return
        self._plan = checked.plan
        announce_plan(checked.plan)
        self._monitors = [Monitor(self._context, checked.plan)] if checked.plan.device == "cuda" else []
        self._replicas = [
            Replica(self._context, index, checked.plan, self._spares, self._remedies, self._run)
            for index in range(len(checked.plan.replicas))
        ]

    def _poll_replica(self, replica: Replica) -> None:
        was_ready = replica.ready
        replica.poll()
        if replica.ready and not was_ready:
            self._log.info("replica ready", replica=replica.index, restarts=replica.restarts)

    def _poll_spares(self) -> None:
        ranks = len(self._plan.replicas[0].devices) if self._plan else 0
        refill = bool(self._replicas) and self._replicas_settled(_REFILL_AFTER) and not self._shutdown
        self._spares.poll(self._config.supervisor.spares * ranks, refill=refill)

    def _replicas_settled(self, seconds: float) -> bool:
        return all(each.settled and self._context.now - each.state.since >= seconds for each in self._replicas)

    def _hear_router(self, report: Report) -> None:
        if report.HasField("request_finished"):
            self._replicas[report.request_finished].tell(policy.FinishedRequest())
            self._router.tell(policy.FinishedRequest())
        for index in report.conviction.replicas:
            self._replicas[index].tell(policy.Excused())

    def _take_signals(self) -> None:
        signals, now, limits = (self._context.family.reactor.signals, self._context.now, self._config.supervisor)
        while signals:
            received = signals.popleft()
            if received == signal.SIGHUP:
                self._log.warning("SIGHUP ignored: restart the server to change its config")
            elif not self._shutdown:
                self._log.info("draining; a second signal stops at once", signal=received.name)
                self._signalled_at = now
                self._shutdown = Shutdown.drain(
                    now, limits.drain_delay * self._context.has_served, limits.drain_timeout
                )
            elif now - self._signalled_at > _SAME_SIGNAL and now < self._shutdown.abort_at:
                self._log.warning("stopping at once", signal=received.name)
                self._shutdown = Shutdown.at_once(now)

    def _stopped(self) -> bool:
        """The router goes first, by itself once its requests are over; shards are needed until then."""
        if not self._shutdown:
            return False
        listening = [child for child in self._router.children if child.phase in (Phase.WAITING, Phase.SERVING)]
        finished = all(child.process.exit and child.process.exit.code == 0 for child in listening)
        return finished or not self._context.has_served or self._context.now >= self._shutdown.kill_at

    def _view(self) -> View:
        context, shutdown, now = self._context, self._shutdown, self._context.now
        state, detail = status.overall(self._replicas, self._preflight.children, has_served=context.has_served)
        if shutdown:
            state, detail = (
                ("failed", str(shutdown.error)) if shutdown.error else ("draining", "the server is stopping")
            )
        return View(
            status=Status(
                state=state,
                detail=detail,
                launcher_pid=os.getpid(),
                router_pid=next((child.process.pid for child in self._router.children), None),
                replicas=map(status.of_replica, self._replicas),
                spares=status.of_shards(self._spares.children),
                incidents=context.ledger.latest,
                remedies=[*self._remedies.in_force.values(), *context.gpus.remedies],
                version=VERSION,
                model=self._config.model.served_name,
                http_port=self._ports.http_port,
                grpc_port=self._ports.grpc_port,
            ),
            routes=[replica.route for replica in self._replicas],
            incident_counts=[
                IncidentCount(cause=cause, process=process, count=count)
                for (cause, process), count in context.ledger.counts.items()
            ],
            gpus=context.gpus.samples.values(),
            has_served=context.has_served,
            refuse_requests=bool(shutdown and now >= shutdown.refuse_at),
            abort_reason=shutdown.reason if shutdown and now >= shutdown.abort_at else "",
        )
