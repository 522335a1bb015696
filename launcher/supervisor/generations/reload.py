"""Takes the server from one config to the next, or back, without failing a request.

    checking → starting → draining → done
        └──────────┴→ failed

The old config serves until `draining`, and only until then can a reload fail.
"""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Literal

import structlog

from launcher.config import Config
from launcher.supervisor.generations import reload_policy
from launcher.supervisor.generations.config_version import ConfigVersion
from launcher.supervisor.generations.models import is_finished
from launcher.supervisor.generations.rollout import Rollout
from launcher.supervisor.generations.workload import Workload
from launcher.supervisor.units.host import Host
from launcher.supervisor.units.router import RouterUnit

# What the listening sockets, the history and the log's writer were made with.
_FIXED_SETTINGS = (
    "server.host",
    "server.http_port",
    "server.grpc_port",
    "server.max_connections",
    "server.max_request_bytes",
    "supervisor.state_dir",
    "log.format",
)
# These may change, but not between set and unset.
_FIXED_PRESENCE = {
    "server.tls_cert": "whether TLS is on",
    "model.id": "whether there is a model",
    "cluster.ray_address": "whether there is a cluster",
}


class Reload:
    def __init__(
        self, host: Host, workload: Workload, router: RouterUnit, read_config: Callable[[], Config] | None
    ) -> None:
        """Without `read_config`, the config in force stays, and only changed weights are loaded."""
        self.state: Literal["checking", "starting", "draining", "done", "failed"] = "checking"
        self.detail = ""
        self._host = host
        self._workload = workload
        self._router = router
        self._old = workload.current
        self._began = host.now
        self._read_result: Config | Exception | None = None  # written once, by the thread that reads
        self._is_only_for_weights = read_config is None
        if read_config:
            host.reactor.run_in_thread(lambda: self._read(read_config))  # a mount can hang
        else:
            self._read_result = self._old.config

    @property
    def can_fail(self) -> bool:
        return self.state in ("checking", "starting")

    @property
    def has_outcome(self) -> bool:
        return self.state in ("done", "failed")

    @property
    def over(self) -> bool:
        """Whether it has an outcome, and no replica still waits for the room of one that is dying."""
        return self.has_outcome and not any(rollout.has_suspended_replicas for rollout in self._rollouts)

    @property
    def is_changing_replicas(self) -> bool:
        return self.state != "checking" and not self.over

    @property
    def _rollouts(self) -> list[Rollout]:
        return list(self._workload.models.rollouts.values())

    def poll(self) -> None:
        new = self._workload.incoming
        if self.state == "checking" and new is None:
            self._await_config()
        elif self.state == "checking" and new:
            self._await_preflight(new)
        elif self.state == "starting" and new:
            self._start(new)
        else:
            if self.state == "draining":
                self._drain()
            for rollout in self._rollouts:
                rollout.resume_where_there_is_room()

    def fail(self, reason: str) -> None:
        self.state = "failed"
        self.detail = reason
        structlog.get_logger().error("reload failed; the old config stays", reason=reason)
        self._workload.end_reload()

    def _read(self, read_config: Callable[[], Config]) -> None:
        try:
            self._read_result = read_config()
        except Exception as error:
            self._read_result = error

    def _await_config(self) -> None:
        result = self._read_result
        if result is None:
            if self._host.now - self._began > self._old.config.supervisor.stall_timeout:
                self.fail("reading the config did not finish within supervisor.stall_timeout")
        elif isinstance(result, Exception):
            self.fail(str(result))
        elif changes := _changes_that_need_a_restart(self._old.config, result):
            self.fail(f"only a restart can change {', '.join(changes)}")
        else:
            self._workload.begin_reload(result)

    def _await_preflight(self, new: ConfigVersion) -> None:
        if new.error:
            self.fail(str(new.error))
        elif refusals := self._new_refusals(new):
            self.fail("; ".join(refusals))
        elif new.preflight_result and self._workload.models.has_a_draining_replica:
            self.detail = "waiting for a replica that is draining"  # until it is settled which are in service
        elif new.preflight_result and not self._workload.models.dying:  # it needs their room
            self.state = "starting"
            self.detail = ""
            self._workload.start_incoming(restarts_all=self._asks_for_a_rolling_restart(new))
            for rollout in self._rollouts:
                rollout.restart_if_weights_are_back()
            if problem := self._workload.models.drains.objection_to(new):
                self.fail(problem)
            elif self._is_only_for_weights and not self._workload.weights_changed:
                self._end_as_needless()

    def _new_refusals(self, new: ConfigVersion) -> list[str]:
        """A model that had failed already, and that this reload does not change, does not stand in its way."""
        failed = self._workload.model_errors
        return [
            f"{name}: {refusal}"
            for name, refusal in new.refusals.items()
            if name not in failed or new.models[name].model != self._old.models[name].model
        ]

    def _asks_for_a_rolling_restart(self, new: ConfigVersion) -> bool:
        """An unchanged config does, unless the reload has some of several models to mend."""
        if new.config != self._old.config:
            return False
        is_any_stranded = any(generation.why_stranded for generation in self._workload.current_generations)
        has_one_to_mend = self._is_only_for_weights or bool(self._workload.model_errors) or is_any_stranded
        return not (new.config.serves_several and has_one_to_mend)

    def _end_as_needless(self) -> None:
        self.state = "done"
        structlog.get_logger().info("the weights are as they were, so the old generation goes on")
        self._workload.end_reload()

    def _start(self, new: ConfigVersion) -> None:
        """Asks the reload policy for each model's next step, and carries it out."""
        models = self._workload.models
        workers = self._workload.workers
        use = self._router.use
        unchanged_workers = self._old.workers  # how those fare is not this reload's doing
        workers_settled = workers.settled(new.workers, ignored=unchanged_workers)
        decisions = {rollout: rollout.decide(use, workers_settled=workers_settled) for rollout in models.changing}

        failures = {
            rollout.current.name: decision.reason
            for rollout, decision in decisions.items()
            if isinstance(decision, reload_policy.Fail)
        }
        for generation in models.arriving:
            if reason := generation.error or use.why_unloadable(generation.number):
                failures[generation.name] = str(reason)
        for name, reason in failures.items():
            self.fail(f"{name}: {reason}" if new.config.serves_several else reason)
            return
        if error := workers.error(ignored=unchanged_workers):
            self.fail(str(error))
            return

        have_arrived = all(each.serves and use.has_loaded(each.number) for each in models.arriving)
        may_all_switch = all(isinstance(decision, reload_policy.Switch) for decision in decisions.values())
        if workers_settled and have_arrived and may_all_switch:
            self._switch()
        elif have_arrived:
            self._carry_out(decisions)
        else:  # no old replica goes, and no request waits, for a reload that a new model may yet fail
            starts = {each: step for each, step in decisions.items() if isinstance(step, reload_policy.StartNew)}
            self._carry_out(starts)

    def _carry_out(self, decisions: Mapping[Rollout, reload_policy.Decision]) -> None:
        for rollout, decision in decisions.items():
            if isinstance(decision, reload_policy.PauseIntake):
                self.detail = "there is no room for old and new together, so new requests wait"
                rollout.is_paused = True
            else:
                rollout.start_or_stop_replicas(decision)

    def _switch(self) -> None:
        self.state = "draining"
        self.detail = "the old replicas are finishing their requests"
        self._workload.switch()

    def _drain(self) -> None:
        models = self._workload.models
        for rollout in models.changing:
            if rollout.transitional and is_finished(rollout.transitional, self._router.use):
                models.drop_transitional(rollout)
        if not any(generation.version is self._old for generation in models.generations):
            self._workload.end_reload()
            self.state = "done"
            self.detail = ""
            structlog.get_logger().info("reloaded", generation=self._workload.current.number)


def _changes_that_need_a_restart(old: Config, new: Config) -> list[str]:
    changes = []
    for name in _FIXED_SETTINGS:
        setting = attrgetter(name)
        if setting(old) != setting(new):
            changes.append(name)
    for name, description in _FIXED_PRESENCE.items():
        setting = attrgetter(name)
        if bool(setting(old)) != bool(setting(new)):
            changes.append(description)
    return changes
