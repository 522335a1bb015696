"""The reconcile loop: it compares what runs with what should, until the server stops."""

import os
import signal
import time
from collections import Counter
from collections.abc import Callable

import structlog

from launcher import logs
from launcher.config import Config
from launcher.errors import StartError
from launcher.supervisor import status
from launcher.supervisor.announce import announce_ready, warn_if_exposed
from launcher.supervisor.commands.book import CommandBook
from launcher.supervisor.destinations import destinations
from launcher.supervisor.generations.changed_weights import ChangedWeights
from launcher.supervisor.generations.reload import Reload
from launcher.supervisor.generations.workload import Workload
from launcher.supervisor.installed_version import InstalledVersion
from launcher.supervisor.ports import Ports
from launcher.supervisor.shutdown import Shutdown
from launcher.supervisor.startup_log import StartupLog
from launcher.supervisor.systemd import Stage, Systemd
from launcher.supervisor.units.helper import HelperUnit
from launcher.supervisor.units.host import Host
from launcher.supervisor.units.router import RouterUnit
from launcher.supervisor.units.spares import Spare
from shard_proto import VERSION
from shard_proto.child import EXIT_TEMPORARY
from shard_proto.v1.control_pb2 import Report, View

_SAME_SIGNAL_WITHIN = 0.05  # Ctrl-C under make or a shell wrapper can arrive twice
_TIME_TO_DIAGNOSE = 60.0  # beyond a stall's own timeout, and the longest back-off


class Supervisor:
    def __init__(self, host: Host, ports: Ports, read_config: Callable[[], Config], startup_log: StartupLog) -> None:
        self._host = host
        self._ports = ports
        self._read_config = read_config
        self._startup_log = startup_log
        self._log = structlog.get_logger()
        self._systemd = Systemd()
        self._began = time.monotonic()
        self._workload = Workload(host)
        self._helper = HelperUnit(host)
        self._router = RouterUnit(host, ports, self._helper.address, self._handle_router_report)
        self._commands = CommandBook(host, self._workload)
        self._changed_weights = ChangedWeights(host, self._workload)
        self._installed_version = InstalledVersion(host.reactor)

        # Once set, these stay set.
        self._has_served = False  # whether the router and something behind it have been ready together
        self._has_started = False  # whether all that loads at the start has also been ready, or has had a failure
        self._has_announced = False

        self._reload_requested = False
        self._reload: Reload | None = None  # the latest; it stays when it is over, for /status
        self._reload_outcomes: Counter[str] = Counter()

        self._shutdown: Shutdown | None = None  # it is only ever replaced by a more urgent one
        self._stop_signalled_at = 0.0

    @property
    def error(self) -> StartError | None:
        """Why the server is stopping, if nobody asked it to."""
        return self._shutdown.error if self._shutdown else None

    @property
    def stopped(self) -> bool:
        """The router goes first, by itself once its requests are over; shards are needed until then."""
        if not self._shutdown:
            return False
        may_have_clients = self._has_served and not self._router.cannot_have_clients
        if not may_have_clients and not self._workload.workers.running:
            return True
        return self._host.now >= self._shutdown.kill_at

    @property
    def _stopping(self) -> bool:
        return self._shutdown is not None

    @property
    def _is_refusing(self) -> bool:
        return self._shutdown is not None and self._host.now >= self._shutdown.refuse_at

    @property
    def _reloading(self) -> bool:
        return self._reload is not None and not self._reload.over

    def run(self) -> None:
        """Returns after a requested stop, and raises StartError after a failure. The caller ends what is left."""
        self.start()
        while not self.stopped:
            self.turn()
        if self.error:
            raise self.error

    def start(self) -> None:
        ports = self._ports
        self._log.info(
            "starting", version=VERSION, pid=os.getpid(), http_port=ports.http_port, grpc_port=ports.grpc_port
        )
        warn_if_exposed(ports, self._host.config)
        self._workload.start_shards_early()

    def turn(self) -> None:
        """One round of the loop. Only `Host.wait` waits; nothing else here may block."""
        self._reconcile()
        self._publish()
        self._host.wait(idle=self._is_idle())
        self._handle_signals()

    def handle_sighup(self) -> None:
        """Asks for a reload. `_poll_reload` begins it, after any start or reload that is under way."""
        self._reload_requested = True

    def handle_stop_signal(self, received: signal.Signals) -> None:
        """The first SIGTERM, SIGINT or SIGQUIT begins a drain, and a second one ends it."""
        now = self._host.now
        if not self._shutdown:
            self._log.info("draining; a second signal stops at once", signal=received.name)
            limits = self._host.config.supervisor
            delay = limits.drain_delay if self._has_served else 0  # otherwise no load balancer sends requests here
            self._shutdown = Shutdown.drain(now, delay, limits.drain_timeout)
            self._stop_signalled_at = now
        elif now - self._stop_signalled_at > _SAME_SIGNAL_WITHIN and now < self._shutdown.abort_at:
            self._log.warning("stopping at once", signal=received.name)
            self._shutdown = Shutdown.at_once(now)

    def _handle_router_report(self, report: Report) -> None:
        if report.HasField("command"):
            self._commands.add(report.command)
        else:
            self._workload.handle_router_report(report)

    def _handle_signals(self) -> None:
        signals = self._host.reactor.signals
        while signals:
            received = signals.popleft()
            if received == signal.SIGHUP:
                self.handle_sighup()
            else:
                self.handle_stop_signal(received)

    def _is_idle(self) -> bool:
        if self._stopping or self._reloading or self._commands.running or self._workload.residency.waiting:
            return False
        return self._router.settled and all(unit.settled for unit in self._workload.units)

    def _reconcile(self) -> None:
        router_error = self._poll_router()
        self._workload.poll(self._router.use, stopping=self._stopping)
        self._poll_helper()
        self._poll_reload()
        self._commands.poll(self._reload, stopping=self._stopping)
        self._installed_version.poll()
        if self._router.ready and self._workload.serves:
            self._has_served = True
        if self._has_served and not self._has_started:
            self._has_started = not status.is_still_starting(self._workload)
        self._stop_if_nothing_can_serve(self._workload_error() or router_error)
        self._router.set_intake(destinations(self._workload), refusing=self._is_refusing)
        if self._is_refusing:
            self._workload.workers.terminate(sparing=self._workers_with_requests())

    def _workers_with_requests(self) -> list[str]:
        assert self._shutdown
        if self._host.now >= self._shutdown.abort_at or self._router.cannot_have_clients:
            return []
        use = self._router.use
        routed = [worker.name for worker in self._workload.workers.all if worker.is_routed]
        return [name for name in routed if not use.follows_intake or use.is_busy(name) or use.is_awaited(name)]

    def _poll_router(self) -> StartError | None:
        """Returns why there will be no router any more, if that is a failure."""
        router = self._router
        if not self._stopping:
            router.poll()
            return router.error
        if router.cannot_have_clients:  # its exit is no incident, although workers may still be draining
            return router.error
        was_ready = router.ready
        router.poll(may_start=bool(router.connections))  # their streams must finish
        has_just_crashed = was_ready and not router.ready
        if has_just_crashed and router.last_incident and not router.error and not router.connections:
            return StartError(f"{router.last_incident.summary} during the drain", exit_code=EXIT_TEMPORARY)
        return router.error

    def _poll_helper(self) -> None:
        """It starts only once the server serves, since the first start needs every core."""
        config = self._host.config
        if self._has_served and (config.models or config.routed_workers):
            self._helper.poll()
            self._helper.inform(self._workload.plans)

    def _begin_reload_if_wanted(self) -> None:
        if not self._has_served or self._reloading or self._stopping:
            return
        if self._reload_requested or self._commands.wants_a_reload:
            self._log.info("reloading")
            self._reload_requested = False
            self._reload = Reload(self._host, self._workload, self._router, self._read_config)
            self._commands.note_new_reload(self._reload)
        elif self._changed_weights.need_a_reload:
            self._log.info("reloading, because the weights have changed")
            self._reload = Reload(self._host, self._workload, self._router, read_config=None)

    def _poll_reload(self) -> None:
        self._changed_weights.poll(reloading=self._reloading)
        self._changed_weights.give_up_on_overdue(self._reload)
        self._begin_reload_if_wanted()
        reload = self._reload
        if reload is None or reload.over:
            return
        had_outcome = reload.has_outcome
        if self._stopping and reload.can_fail:
            reload.fail("the server is stopping")
        else:
            reload.poll()
        if reload.has_outcome and not had_outcome:
            self._reload_outcomes[reload.state] += 1
        if self._host.config is not self._workload.current.config:
            self._apply_config(self._workload.current.config)

    def _apply_config(self, config: Config) -> None:
        self._host.config = config
        self._router.configure(config)
        logs.set_level(config.log)
        warn_if_exposed(self._ports, config)

    def _workload_error(self) -> StartError | None:
        if self._reload and self._reload.can_fail:
            return None  # the new config may yet save a server whose replicas have all failed
        if error := self._workload.error:
            return error
        if error := self._changed_weights.error(self._reload, stopping=self._stopping):
            return error
        return self._workload.workers.error() if self._has_nothing_left() else None

    def _has_nothing_left(self) -> bool:
        return self._workload.has_nothing_left and not self._reloading

    def _stop_if_nothing_can_serve(self, error: StartError | None) -> None:
        if error and not self.error:
            self._shutdown = Shutdown.at_once(self._host.now, error)
        elif not self._stopping and self._has_nothing_left():
            self._log.info("every worker has exited")
            self._shutdown = Shutdown.at_once(self._host.now)

    def _publish(self) -> None:
        """Tells the router, the log and systemd how things stand."""
        view = self._view()
        self._router.inform(self._workload.plans, view)
        self._log_startup()
        self._tell_systemd(view)

    def _view(self) -> View:
        view = status.build_view(
            self._host, self._workload, self._reload, has_served=self._has_served, has_started=self._has_started
        )
        if self._shutdown:
            status.add_shutdown(view, self._shutdown, self._host.now)
        view.intake.CopyFrom(self._router.intake)
        view.reloads.update(self._reload_outcomes)
        self._commands.describe_in(view)
        view.status.http_port = self._ports.http_port
        view.status.grpc_port = self._ports.grpc_port
        if pid := self._router.pid:
            view.status.router_pid = pid
        if pid := self._helper.pid:
            view.status.helper_pid = pid
        view.status.installed_version = self._installed_version.value
        return view

    def _log_startup(self) -> None:
        units = [self._router, *self._workload.units]
        if self._has_served:  # before that, the spares are the first shards
            units = [unit for unit in units if not isinstance(unit, Spare)]
        self._startup_log.show([child for unit in units for child in unit.children], self._host.now)

        if self._has_announced or self._stopping:
            return
        if self._has_started and self._workload.settled_for(0):
            self._has_announced = True
            failed = self._workload.model_errors
            plans = [plan for name, plan in self._workload.current.plans.items() if name not in failed]
            announce_ready(plans, self._ports, self._host.config, time.monotonic() - self._began)

    def _tell_systemd(self, view: View) -> None:
        stage: Stage
        if self._stopping:
            stage = "stopping"
        elif not self._has_announced:
            stage = "starting"
        elif self._reloading:
            stage = "reloading"
        else:
            stage = "ready"
        summary = view.status.state
        if view.status.detail:
            summary += f": {view.status.detail}"
        self._systemd.tell(stage, summary, self._host.config.supervisor.startup_stall_timeout + _TIME_TO_DIAGNOSE)
