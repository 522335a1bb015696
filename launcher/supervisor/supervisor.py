"""The reconcile loop: it compares what runs with what should, until the server stops."""

import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

import structlog

from launcher import logs
from launcher.config import Config
from launcher.errors import StartError
from launcher.supervisor import status
from launcher.supervisor.announce import Narrator, announce_ready, warn_if_exposed
from launcher.supervisor.generations.rollout import Generations
from launcher.supervisor.ports import Ports
from launcher.supervisor.recovery import restart_policy
from launcher.supervisor.shutdown import Shutdown
from launcher.supervisor.systemd import Systemd
from launcher.supervisor.units.base import Context
from launcher.supervisor.units.services import Router
from shard_proto import VERSION
from shard_proto.child import EXIT_TEMPORARY
from shard_proto.progress import IDLE_TICK, Phase
from shard_proto.v1.control_pb2 import Report, Setup, View

BUSY_TICK = 0.025
_SAME_SIGNAL = 0.05  # Ctrl-C under make or a shell wrapper can arrive twice
_TIME_TO_DIAGNOSE = 60.0  # beyond a stall's own timeout, and the longest back-off


class Server:
    def __init__(self, context: Context, reread: Callable[[], Config], run: Path, narrator: Narrator) -> None:
        self._context, self._reread, self._narrator = context, reread, narrator
        self._log, self._began, self._systemd = structlog.get_logger(), time.monotonic(), Systemd()
        self._ports = ports = Ports(context.config.server)
        setup = Setup(
            config_json=context.config.model_dump_json(),
            grpc_address=ports.address(ports.grpc_port),
            link_secret=context.link_secret,
        )
        self._generations = Generations(context, run)
        self._router = Router(context, setup, ports.http.fileno(), self._hear_router)
        self._shutdown: Shutdown | None = None
        self._signalled_at = 0.0
        self._announced = False

    def run(self) -> None:
        """Returns after a requested stop, raises StartError after a failure. The caller ends what is left."""
        context, ports, generations = self._context, self._ports, self._generations
        self._log.info(
            "starting", version=VERSION, pid=os.getpid(), http_port=ports.http_port, grpc_port=ports.grpc_port
        )
        warn_if_exposed(ports, context.config.server)
        generations.start_early()
        while not self._stopped():
            self._reconcile()
            changing = self._shutdown or generations.reloading
            settled = not changing and all(unit.settled for unit in (self._router, *generations.units))
            context.family.reactor.turn(IDLE_TICK if settled else BUSY_TICK)
            context.family.observe()
            context.oom.observe(context.now)
            self._take_signals()
        if self._shutdown and self._shutdown.error:
            raise self._shutdown.error

    def _reconcile(self) -> None:
        context, generations, router = self._context, self._generations, self._router
        stopping, had_router = bool(self._shutdown), router.ready
        if not (stopping and self._router_has_left):  # workers may still be draining
            router.poll(may_start=not stopping)
        generations.poll(stopping=stopping)
        generations.poll_reload(self._reread, router, stopping=stopping)
        if context.config is not generations.current.config:
            self._apply(generations.current.config)
        context.has_served |= router.ready and generations.serves

        error = generations.error or router.error
        if stopping and had_router and not router.children and router.last_incident:
            error = error or StartError(f"{router.last_incident.summary} during the drain", exit_code=EXIT_TEMPORARY)
        if error and not (self._shutdown and self._shutdown.error):
            self._shutdown = Shutdown.at_once(context.now, error)
        elif generations.has_nothing_left and not self._shutdown:
            self._log.info("every worker has exited")
            self._shutdown = Shutdown.at_once(context.now)
        if self._shutdown and context.now >= self._shutdown.refuse_at:
            generations.workers.retire()
        view = self._view()
        router.inform([each.plan for each in generations.all if each.plan], view)
        self._narrate(view)

    def _apply(self, config: Config) -> None:
        self._context.config = config
        self._router.configure(config)
        logs.set_level(config.log)
        warn_if_exposed(self._ports, config.server)

    def _narrate(self, view: View) -> None:
        context, generations, current = self._context, self._generations, self._generations.current
        units = [unit for unit in (self._router, *generations.units) if not context.has_served or unit.role != "spare"]
        self._narrator.follow([child for unit in units for child in unit.children], context.now)
        if context.has_served and not (self._announced or self._shutdown) and current.settled_for(0):
            self._announced = True
            announce_ready(current.plan, self._ports, context.config.server, time.monotonic() - self._began)

        stage = "starting" if not self._announced else "reloading" if generations.reloading else "ready"
        patience = context.config.supervisor.startup_stall_timeout + _TIME_TO_DIAGNOSE
        summary = f"{view.status.state}: {view.status.detail}".removesuffix(": ")
        self._systemd.tell("stopping" if self._shutdown else stage, summary, patience)

    def _hear_router(self, report: Report) -> None:
        self._generations.hear_router(report)
        if report.HasField("request_finished"):
            self._router.tell(restart_policy.FinishedRequest())

    def _take_signals(self) -> None:
        context = self._context
        signals, now, limits = context.family.reactor.signals, context.now, context.config.supervisor
        while signals:
            received = signals.popleft()
            if received == signal.SIGHUP:
                self._generations.reload_wanted = True
            elif not self._shutdown:
                self._log.info("draining; a second signal stops at once", signal=received.name)
                self._signalled_at = now
                self._shutdown = Shutdown.drain(now, limits.drain_delay * context.has_served, limits.drain_timeout)
            elif now - self._signalled_at > _SAME_SIGNAL and now < self._shutdown.abort_at:
                self._log.warning("stopping at once", signal=received.name)
                self._shutdown = Shutdown.at_once(now)

    def _stopped(self) -> bool:
        """The router goes first, by itself once its requests are over; shards are needed until then."""
        if not self._shutdown:
            return False
        idle = (self._router_has_left or not self._context.has_served) and not self._generations.workers.running
        return idle or self._context.now >= self._shutdown.kill_at

    @property
    def _router_has_left(self) -> bool:
        listening = [child for child in self._router.children if child.phase in (Phase.WAITING, Phase.SERVING)]
        return all(child.process.exit and child.process.exit.code == 0 for child in listening)

    def _view(self) -> View:
        view = status.view(self._context, self._generations, self._shutdown)
        view.intake.CopyFrom(self._router.intake)
        view.status.http_port, view.status.grpc_port = self._ports.http_port, self._ports.grpc_port
        for pid in filter(None, (child.process.pid for child in self._router.children)):
            view.status.router_pid = pid
        return view
