"""Loads each model and routed worker when it is wanted, and unloads those on demand. The policy says which."""

from dataclasses import dataclass

import structlog

from launcher.config.schema import ModelConfig, WorkerConfig
from launcher.supervisor.generations import residency_policy
from launcher.supervisor.generations.config_version import ConfigVersion
from launcher.supervisor.generations.models import Models, claims_of
from launcher.supervisor.generations.residency_policy import Claims, Resident, Waiting
from launcher.supervisor.processes.clock import Clock
from launcher.supervisor.units.router_use import RouterUse
from launcher.supervisor.units.worker import WorkerSpec
from launcher.supervisor.units.workers import Workers

_Settings = ModelConfig | WorkerConfig


@dataclass
class _Stay:
    """One tenant's time from its loading on."""

    began_at: float
    used_at: float
    ready_at: float | None = None
    visits: int = 0  # as the router last counted them


class Residency:
    def __init__(self, clock: Clock, models: Models, workers: Workers) -> None:
        self.waiting: list[str] = []  # for room, the earliest first
        self._clock = clock
        self._models = models
        self._workers = workers
        self._stays: dict[str, _Stay] = {}

    def poll(self, version: ConfigVersion, use: RouterUse, *, stopping: bool) -> None:
        """While the server stops, it loads only for the requests that it has taken in."""
        unloaded = self._unloaded(version)
        wanted = [
            name
            for name, (settings, _) in unloaded.items()
            if use.is_awaited(name) or (settings.load == "start" and not stopping)
        ]
        self.waiting = [name for name in dict.fromkeys([*self.waiting, *wanted]) if name in wanted]
        residents = self._residents(version, use)
        self._stays = {resident.name: self._stays[resident.name] for resident in residents}
        waiting = [Waiting(name, unloaded[name][1]) for name in self.waiting]
        decision = residency_policy.decide(waiting, residents, self._leaving(), self._capacity(version))

        log = structlog.get_logger()
        for resident in residents:
            if resident.name in decision.unload:
                reason = "it has been idle for its idle_timeout" if resident.is_overdue else "another needs the room"
                log.info("unloading", model=resident.name, reason=reason)
                self._unload(resident.name, version)
        for name in decision.load:
            if unloaded[name][0].load == "demand":
                log.info("loading on demand", model=name)
            self.waiting.remove(name)
            self._load(name, version)

    def _load(self, name: str, version: ConfigVersion) -> None:
        if name in version.plans:
            self._models.load(version, name)
        else:
            self._workers.loaded.add(name)

    def _unload(self, name: str, version: ConfigVersion) -> None:
        del self._stays[name]
        if name in version.plans:
            self._models.unload(name)
        else:
            self._workers.loaded.remove(name)

    def _unloaded(self, version: ConfigVersion) -> dict[str, tuple[_Settings, Claims]]:
        """A worker whose last process is still there cannot start, and so is left out."""
        unloaded: dict[str, tuple[_Settings, Claims]] = {}
        for name, plan in version.plans.items():
            if name not in self._models.rollouts:
                unloaded[name] = (version.models[name].model, claims_of(plan))
        for spec in version.workers:
            name = spec.config.name
            if spec.config.load == "demand" and name not in self._workers.loaded and not self._workers.named(name):
                unloaded[name] = (spec.config, _claims_of_worker(spec))
        return unloaded

    def _residents(self, version: ConfigVersion, use: RouterUse) -> list[Resident]:
        """One that has given up holds nothing, and stays as it is until a reload."""
        residents = []
        for name, rollout in self._models.rollouts.items():
            generation = rollout.current
            if not generation.error:
                resident = self._observe(version.models[name].model, claims_of(generation.plan), use, generation.serves)
                if rollout.is_changing:
                    resident = resident._replace(may_be_unloaded=False, idle_timeout=None)
                residents.append(resident)
        for spec in version.workers:
            worker = self._workers.named(spec.config.name)
            is_loaded = spec.config.load == "demand" and spec.config.name in self._workers.loaded
            if is_loaded and not (worker and worker.error):
                is_ready = bool(worker and worker.ready)
                residents.append(self._observe(spec.config, _claims_of_worker(spec), use, is_ready))
        return residents

    def _observe(self, settings: _Settings, claims: Claims, use: RouterUse, is_ready: bool) -> Resident:
        now = self._clock.now
        name = settings.name
        stay = self._stays.setdefault(name, _Stay(began_at=now, used_at=now))
        if is_ready and stay.ready_at is None:
            stay.ready_at = now
            stay.used_at = now
        visits = use.reported.visits.get(name, 0)
        if use.is_busy(name) or use.is_awaited(name) or visits != stay.visits or not use.has_reported:
            stay.used_at = now
        stay.visits = visits
        ready_at = now if stay.ready_at is None else stay.ready_at
        return Resident(
            name,
            claims,
            may_be_unloaded=settings.load == "demand" and not use.is_awaited(name),
            idle_for=now - stay.used_at,
            idle_timeout=None if stay.ready_at is None else settings.idle_timeout,
            loading_took=ready_at - stay.began_at,
            served_for=now - ready_at,
        )

    def _capacity(self, version: ConfigVersion) -> Claims:
        """A lone model is planned to have its devices to itself, so its last load must be gone before the next."""
        if len(version.models) > 1:
            return version.capacity
        going = [each for each in [*self._models.leaving, *self._models.dying] if each.name in version.models]
        return {device: 0 for each in going for device in claims_of(each.plan)} | version.capacity

    def _leaving(self) -> list[Claims]:
        current = self._models.current_generations
        others = [each for each in [*self._models.generations, *self._models.dying] if each not in current]
        claims: list[Claims] = [claims_of(generation.plan) for generation in others if generation.holds_memory]
        for worker in self._workers.all:
            if worker.has_processes and (worker.is_leaving or worker.name not in self._workers.loaded):
                claims.append(_claims_of_worker(worker.spec))
        return claims


def _claims_of_worker(spec: WorkerSpec) -> Claims:
    """How much memory a worker takes is not known, so those on demand that list the same GPU take turns."""
    return dict.fromkeys(spec.gpus or (), 1) if spec.config.load == "demand" else {}
