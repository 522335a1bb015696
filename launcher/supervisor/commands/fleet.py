"""The replicas by their ids, as commands see and change them."""

from launcher.supervisor.commands.policy import Effect, Facts
from launcher.supervisor.generations.workload import Workload
from launcher.supervisor.units.replica import Replica


class Fleet:
    """An id outlasts the `Replica` that has it, which a reload replaces and an unloaded model lacks."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._models = workload.models

    def others_of_its_model(self, number: int) -> set[int]:
        for ids in self._models.ids_by_model(self._workload.current).values():
            if number in ids:
                return set(ids) - {number}
        return set()

    def facts_about(self, number: int) -> Facts:
        """Those about the replica and its model."""
        name = self._model_of(number)
        if name is None:
            return Facts(number, exists=False)
        facts = Facts(
            number,
            model=name,
            has_processes=self._has_processes(number),
            other_users=self._models.drains.other_users(number, self._workload.current),
        )
        replica = self._replica(number)
        if replica is None:
            return self._without_a_replica(facts)
        generation = self._models.rollouts[name].current
        error = replica.error or generation.fatal_error
        others = [other for other in generation.replicas if other is not replica]
        return facts._replace(
            duty=replica.duty,
            ready=replica.ready,
            has_requests=not replica.is_emptied,
            error=str(error) if error else None,
            last_incident=replica.last_incident.summary if replica.last_incident else None,
            why_blocked=_why_blocked(replica),
            others_serve=any(other.ready and other.duty == "serving" for other in others),
        )

    def apply(self, effect: Effect, number: int) -> None:
        replica = self._replica(number)
        match effect:
            case Effect.BEGIN_DRAINING if replica:
                replica.begin_draining()
            case Effect.CANCEL_DRAINING if replica:
                replica.cancel_draining()
            case Effect.TAKE_OUT:
                self._models.drains.add(number, self._workload.current)
                if replica:
                    replica.take_out_of_service()
            case Effect.START_AFRESH:
                self._models.drains.remove(number, self._workload.current)
                if replica:
                    self._start_afresh(replica)

    def _start_afresh(self, replica: Replica) -> None:
        name = replica.generation.config.model.name
        if self._models.rollouts[name].current.error and self._workload.current.config.serves_several:
            self._models.unload(name)  # others may have taken its room, so it must be loaded as any model is
        else:
            replica.start_afresh()

    def _without_a_replica(self, facts: Facts) -> Facts:
        drained = self._models.drains.drained.keys()
        is_on_demand = self._workload.current.models[facts.model].model.load == "demand"
        is_waiting = facts.model in self._workload.residency.waiting
        return facts._replace(
            duty="drained" if facts.replica in drained else "serving",
            ready=False,
            why_blocked="other models to make room" if is_waiting else None,
            model_is_unloaded=is_on_demand and not is_waiting,
            others_serve=bool(self.others_of_its_model(facts.replica) - drained),
        )

    def _model_of(self, number: int) -> str | None:
        ids_by_model = self._models.ids_by_model(self._workload.current)
        return next((name for name, ids in ids_by_model.items() if number in ids), None)

    def _replica(self, number: int) -> Replica | None:
        return next((replica for replica in self._workload.current_replicas if replica.id == number), None)

    def _has_processes(self, number: int) -> bool:
        """Those of a model that is being unloaded count too, and so does a monitor that has its GPUs open."""
        if any(version.monitor.holds_a_drained_gpu for version in self._workload.versions):
            return True
        generations = [*self._models.generations, *self._models.dying]
        replicas = [replica for each in generations for replica in each.replicas if replica.id == number]
        return any(replica.children or replica.dying for replica in replicas)


def _why_blocked(replica: Replica) -> str | None:
    if replica.weights_changed:
        return "a reload of the weights, which have changed"
    return "a node with room for it" if replica.waits_for_room else None
