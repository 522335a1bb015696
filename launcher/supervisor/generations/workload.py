"""All that the config asks a host to run: its models and its workers."""

from collections.abc import Collection

import structlog

from launcher.config import Config
from launcher.errors import StartError
from launcher.supervisor.announce import announce_plan
from launcher.supervisor.generations import spare_needs
from launcher.supervisor.generations.config_version import ConfigVersion
from launcher.supervisor.generations.generation import Generation
from launcher.supervisor.generations.models import Models
from launcher.supervisor.generations.residency import Residency
from launcher.supervisor.units.base import Unit
from launcher.supervisor.units.host import Host
from launcher.supervisor.units.replica import Replica
from launcher.supervisor.units.router_use import RouterUse
from launcher.supervisor.units.workers import Workers
from shard_proto.v1.control_pb2 import Plan, Report


class Workload:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._latest_number = 1  # a reload that fails uses up a number too
        self.current = ConfigVersion(host, host.config, self._latest_number)
        # During a reload one of these is set: first `incoming`, and after the switch `outgoing`.
        self.incoming: ConfigVersion | None = None
        self.outgoing: ConfigVersion | None = None
        self.models = Models(host)
        self.workers = Workers(host)
        self.residency = Residency(host.reactor.clock, self.models, self.workers)
        self._logged_errors: dict[str, StartError] = {}  # by model

    @property
    def versions(self) -> list[ConfigVersion]:
        """The current one comes first."""
        return [version for version in (self.current, self.incoming, self.outgoing) if version]

    @property
    def generations(self) -> list[Generation]:
        return self.models.generations

    @property
    def plans(self) -> list[Plan]:
        """Those that requests may need."""
        return [generation.plan for generation in self.generations if not generation.error]

    @property
    def current_generations(self) -> list[Generation]:
        return self.models.current_generations

    @property
    def current_replicas(self) -> list[Replica]:
        replicas = [replica for generation in self.current_generations for replica in generation.replicas]
        return sorted(replicas, key=lambda replica: replica.id)

    @property
    def units(self) -> list[Unit]:
        units = [unit for version in self.versions for unit in version.units]
        for generation in self.generations:
            units += generation.own_replicas
        return [*units, *self._host.spares.all, *self.workers.all]

    @property
    def serves(self) -> bool:
        """Whether a request could be answered, or wait for what loads on demand or for a worker."""
        current = self.current
        if current.preflight_result and current.config.routed_workers:
            return True
        if any(current.models[name].model.load == "demand" for name in current.plans):
            return True
        if current.config.models:
            return any(generation.serves for generation in self.current_generations)
        return self.workers.settled(current.workers) and self.workers.any_ready

    @property
    def weights_changed(self) -> bool:
        return any(generation.weights_changed for generation in self.current_generations)

    @property
    def model_errors(self) -> dict[str, StartError]:
        """By name, why each of the current config's models that will never serve under it will not."""
        errors = {name: self.models.error_of(self.current, name) for name in self.current.models}
        return {name: error for name, error in errors.items() if error}

    @property
    def has_nothing_left(self) -> bool:
        """Whether it consists of workers alone, and each of them has exited or given up."""
        if self.current.config.models or not self.current.workers or self._may_yet_use_a_routed_worker:
            return False
        return self.workers.settled(self.current.workers) and not self.workers.any_ready

    @property
    def error(self) -> StartError | None:
        """Why no request will ever be answered under the current config, if it has a model."""
        errors = self.model_errors
        if not errors or len(errors) < len(self.current.models) or self._may_yet_use_a_routed_worker:
            return self.current.error
        if len(errors) == 1:
            return next(iter(errors.values()))
        problems = [f"{name}: {problem}" for name, error in errors.items() for problem in error.problems]
        return StartError(*problems, exit_code=min(error.exit_code for error in errors.values()))

    @property
    def _may_yet_use_a_routed_worker(self) -> bool:
        for config in self.current.config.routed_workers:
            worker = self.workers.named(config.name)
            if worker is None or not (worker.error or (worker.exited and config.load == "start")):
                return True
        return False

    def settled_for(self, seconds: float) -> bool:
        """Whether every replica has been up, or out for good, for so long."""
        if not self.current.preflight_result:
            return False
        return all(generation.settled_for(seconds) for generation in self.current_generations)

    def start_shards_early(self) -> None:
        """The first shards import torch, as spares, while preflight runs."""
        needs = spare_needs.before_preflight(self.current)
        if needs.shards:
            self._host.spares.poll(needs.shards, needs.environment, refill=True)

    def poll(self, use: RouterUse, *, stopping: bool) -> None:
        self._poll_spares(stopping=stopping)
        for version in self.versions:
            had_passed = bool(version.preflight_result)
            version.poll(stopping=stopping)
            if version.preflight_result and not had_passed:
                self._take_in(version)
        # While a reload starts its generations, what is loaded must stay as that reload found it.
        if not (self.incoming and self.incoming.may_start):
            self.residency.poll(self.current, use, stopping=stopping)
        self.models.poll(use)
        self._poll_workers(use, stopping=stopping)
        if self.current.config.serves_several:  # otherwise the server's own end tells of it
            self._log_failed_models()

    def handle_router_report(self, report: Report) -> None:
        """Passes it to each replica that it names, unless that replica's generation has ended."""
        kind = report.WhichOneof("kind")
        assert kind
        named = list(report.blame.replicas) if kind == "blame" else [getattr(report, kind)]
        for replica in named:
            for generation in self.generations:
                if generation.number == replica.generation:
                    generation.replicas[replica.index].handle_router_report(report)
        if kind == "blame":
            self._host.blames.add(report.blame)
            self.blame_request(report.blame.crashes)

    def blame_request(self, crashes: Collection[int]) -> None:
        for generation in self.generations:
            generation.blame_request(crashes)

    def begin_reload(self, config: Config) -> None:
        self._latest_number += 1
        loaded = [generation.name for generation in self.current_generations if generation.holds_memory]
        self.incoming = ConfigVersion(self._host, config, self._latest_number, self.current, loaded)

    def start_incoming(self, *, restarts_all: bool) -> None:
        """Once its preflight has passed."""
        assert self.incoming
        self.models.begin_reload(self.current, self.incoming, restarts_all=restarts_all)
        self.workers.forget_failed()
        # One on demand that has changed may need other room, so it waits for its next request.
        self.workers.loaded &= {spec.config.name for spec in self.incoming.workers if spec in self.current.workers}
        self.incoming.may_start = True

    def switch(self) -> None:
        """Makes the incoming config the current one."""
        assert self.incoming
        self.outgoing = self.current
        self.current = self.incoming
        self.incoming = None
        self.models.switch()
        self.models.drains.switch_to(self.current)

    def end_reload(self) -> None:
        """Ends whatever is not current: the new config if there has been no switch, and otherwise the old one."""
        self.models.end_reload(self.current)
        if other := self.incoming or self.outgoing:
            other.close()
        self.incoming = None
        self.outgoing = None

    def _take_in(self, version: ConfigVersion) -> None:
        for name, plan in version.plans.items():
            announce_plan(plan, {"model": name} if version.config.serves_several else {})
            if version is self.current:
                self.models.replica_ids.of(name, plan)  # in the config's order, whichever is loaded first

    def _log_failed_models(self) -> None:
        errors = self.model_errors
        for name, error in errors.items():
            if self._logged_errors.get(name) is not error:
                structlog.get_logger().error("model failed; a reload tries it again", model=name, reason=str(error))
        self._logged_errors = errors

    def _poll_workers(self, use: RouterUse, *, stopping: bool) -> None:
        """Workers change as soon as a new config has passed preflight, and change back if its reload fails."""
        version = self.incoming if self.incoming and self.incoming.may_start else self.current
        self.workers.poll(version.workers, version.config.supervisor, version.gpu_health, use, stopping=stopping)

    def _poll_spares(self, *, stopping: bool) -> None:
        needs = spare_needs.after_preflight(self.current, self.current_generations, self._host.now)
        refill = needs.may_refill and not stopping
        self._host.spares.poll(needs.shards, needs.environment, refill=refill, preload=needs.modules)
