"""All that the config asks a host to run: its models and its workers."""

from collections.abc import Collection, Mapping

from launcher.config import Config
from launcher.errors import StartError
from launcher.supervisor.announce import announce_plan
from launcher.supervisor.generations.config_version import ConfigVersion
from launcher.supervisor.generations.generation import Generation
from launcher.supervisor.generations.rollout import Rollout
from launcher.supervisor.recovery.remedies import Remedies
from launcher.supervisor.units.base import Unit
from launcher.supervisor.units.host import Host
from launcher.supervisor.units.replica import Replica
from launcher.supervisor.units.workers import Workers
from shard_proto.v1.control_pb2 import Report

_REFILL_SPARES_AFTER = 0.5  # importing torch takes a core, which the first or resumed requests need more
_MOST_SHARDS_STARTED_EARLY = 8


class Workload:
    def __init__(self, host: Host) -> None:
        self._host = host
        self.latest_number = 1  # a reload that fails uses up a number too
        self.current = ConfigVersion(host, host.config, self.latest_number)
        # During a reload one of these is set: first `incoming`, and after the switch `outgoing`.
        self.incoming: ConfigVersion | None = None
        self.outgoing: ConfigVersion | None = None
        # By model key. A model appears once preflight has planned it, so a config of workers alone has none.
        self.models: dict[str, Rollout] = {}
        self.workers = Workers(host)

    @property
    def versions(self) -> list[ConfigVersion]:
        """The current one comes first."""
        return [version for version in (self.current, self.incoming, self.outgoing) if version]

    @property
    def generations(self) -> list[Generation]:
        return [generation for rollout in self.models.values() for generation in rollout.generations]

    @property
    def current_generations(self) -> list[Generation]:
        return [rollout.current for rollout in self.models.values()]

    @property
    def current_replicas(self) -> list[Replica]:
        return [replica for generation in self.current_generations for replica in generation.replicas]

    @property
    def units(self) -> list[Unit]:
        units = [unit for version in self.versions for unit in version.units]
        for generation in self.generations:
            units += generation.own_replicas
        return [*units, *self._host.spares.all, *self.workers.all]

    @property
    def serves(self) -> bool:
        if self.current.config.model.id:
            return any(generation.serves for generation in self.current_generations)
        return self.workers.settled(self.current.workers) and self.workers.any_ready

    @property
    def weights_changed(self) -> bool:
        return any(generation.weights_changed for generation in self.current_generations)

    @property
    def has_nothing_left(self) -> bool:
        """Whether it consists of workers alone, and each of them has exited or given up."""
        if self.current.config.model.id or not self.current.workers:
            return False
        return self.workers.settled(self.current.workers) and not self.workers.any_ready

    def error_of(self, version: ConfigVersion) -> StartError | None:
        """Why no model will ever serve under this config, if so."""
        errors = [generation.error for generation in self.generations if generation.number == version.number]
        if errors and all(errors):
            return errors[0]
        return version.error

    def settled_for(self, seconds: float) -> bool:
        """Whether every replica has been up, or out for good, for so long."""
        if not self.current.preflight_result:
            return False
        return all(generation.settled_for(seconds) for generation in self.current_generations)

    def start_shards_early(self) -> None:
        """The first shards import torch, as spares, while preflight runs."""
        config = self.current.config
        if not config.has_local_shards:
            return
        replicas = 1 if config.shards.replicas == "auto" else config.shards.replicas
        ranks = 1 if config.shards.tensor_parallel == "auto" else config.shards.tensor_parallel
        count = min(replicas * ranks, _MOST_SHARDS_STARTED_EARLY)
        self._host.spares.poll(count, self._spare_env(), refill=True)

    def poll(self, *, stopping: bool) -> None:
        self._poll_spares(stopping=stopping)
        for version in self.versions:
            had_passed = bool(version.preflight_result)
            version.poll(stopping=stopping)
            if version.preflight_result and not had_passed:
                self._add_generations(version)
        for generation in self.generations:
            generation.poll()
        self._poll_workers(stopping=stopping)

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
        self.latest_number += 1
        self.incoming = ConfigVersion(self._host, config, self.latest_number, running=self.current.preflight_result)

    def switch(self) -> None:
        """Makes the incoming config the current one."""
        assert self.incoming
        self.outgoing = self.current
        self.current = self.incoming
        self.incoming = None
        for rollout in self.models.values():
            rollout.switch()

    def end_reload(self) -> None:
        """Ends whatever is not current: the new config if there has been no switch, and otherwise the old one."""
        for rollout in self.models.values():
            rollout.drop_transitional()
        if other := self.incoming or self.outgoing:
            other.close()
        self.incoming = None
        self.outgoing = None

    def _add_generations(self, version: ConfigVersion) -> None:
        for key, plan in version.plans.items():
            announce_plan(plan)
            if rollout := self.models.get(key):
                rollout.begin(Generation(self._host, version, plan, previous=rollout.current))
            else:
                self.models[key] = Rollout(Generation(self._host, version, plan), self._host.devices)
        self.workers.forget_failed()

    def _poll_workers(self, *, stopping: bool) -> None:
        """Workers change as soon as a new config has passed preflight, and change back if its reload fails."""
        version = self.incoming if self.incoming and self.incoming.preflight_result else self.current
        self.workers.poll(version.workers, version.config.supervisor, version.gpu_health, stopping=stopping)

    def _poll_spares(self, *, stopping: bool) -> None:
        generations = self.current_generations
        wanted = max((generation.spares_wanted for generation in generations), default=0)
        preload = generations[0].state.remedies.modules_to_preload(generations[0].plan) if generations else []
        refill = self.settled_for(_REFILL_SPARES_AFTER) and not stopping
        self._host.spares.poll(wanted, self._spare_env(), refill=refill, preload=preload)

    def _spare_env(self) -> Mapping[str, str]:
        generations = self.current_generations
        remedies = generations[0].state.remedies if generations else Remedies(self.current.config)
        return remedies.torch_environment()
