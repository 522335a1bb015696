"""The generations of all models, as they are loaded, replaced by a reload, and unloaded."""

from collections import Counter

from launcher.errors import StartError
from launcher.supervisor.generations.config_version import ConfigVersion
from launcher.supervisor.generations.drains import Drains
from launcher.supervisor.generations.generation import Generation
from launcher.supervisor.generations.replica_ids import ReplicaIds
from launcher.supervisor.generations.residency_policy import lacking_room
from launcher.supervisor.generations.rollout import Rollout
from launcher.supervisor.generations.unconcerned import shards_read_the_same
from launcher.supervisor.units.host import Host
from launcher.supervisor.units.replica import GenerationState
from launcher.supervisor.units.router_use import RouterUse
from shard_proto.v1.control_pb2 import Plan


class Models:
    """A generation is in exactly one of `rollouts`, `arriving`, `leaving` and `dying`."""

    def __init__(self, host: Host) -> None:
        self.rollouts: dict[str, Rollout] = {}  # by name, the current config's models that are loaded or loading
        self.arriving: list[Generation] = []  # of models that a reload adds, until its switch
        self.leaving: list[Generation] = []  # they get no new request, and end after their last
        self.dying: list[Generation] = []  # they have ended, but their processes may still hold memory
        self.latest_number = 0
        self.replica_ids = ReplicaIds()
        self.drains = Drains(self.replica_ids, host.devices)
        self._last_loads: dict[str, GenerationState] = {}  # of the models that have been unloaded
        self._host = host

    @property
    def generations(self) -> list[Generation]:
        in_rollouts = [generation for rollout in self.rollouts.values() for generation in rollout.generations]
        return [*in_rollouts, *self.arriving, *self.leaving]

    @property
    def current_generations(self) -> list[Generation]:
        return [rollout.current for rollout in self.rollouts.values()]

    @property
    def changing(self) -> list[Rollout]:
        return [rollout for rollout in self.rollouts.values() if rollout.transitional]

    @property
    def has_a_draining_replica(self) -> bool:
        return any(replica.duty == "draining" for each in self.current_generations for replica in each.replicas)

    def ids_by_model(self, version: ConfigVersion) -> dict[str, list[int]]:
        """Of the replicas, whether or not their models are loaded."""
        return {name: self.replica_ids.of(name, plan) for name, plan in version.plans.items()}

    def error_of(self, version: ConfigVersion, name: str) -> StartError | None:
        """Why this model of the current config will never serve under it, if so."""
        rollout = self.rollouts.get(name)
        return rollout.current.error if rollout else version.refusals.get(name)

    def poll(self, use: RouterUse) -> None:
        for generation in self.generations:
            generation.poll()
        for generation in self.current_generations:
            if reason := use.why_unloadable(generation.number):
                generation.give_up(StartError(reason))
        for generation in [each for each in self.leaving if is_finished(each, use)]:
            self.leaving.remove(generation)
            self._end(generation)
        self.dying = [generation for generation in self.dying if generation.holds_memory]

    def load(self, version: ConfigVersion, name: str) -> None:
        """What an earlier load has taught still holds: that the plan works, and until a reload, its remedies."""
        generation = self._new_generation(version, name)
        state = generation.state
        if last := self._last_loads.pop(name, None):
            if shards_read_the_same(last.config, last.plan, state.config, state.plan):
                state.has_served_before = last.has_served or last.has_served_before
            if last.config is state.config:
                state.remedies = last.remedies
        self.rollouts[name] = Rollout(generation, self._host.devices)

    def unload(self, name: str) -> None:
        generation = self.rollouts.pop(name).current
        self._last_loads[name] = generation.state
        for replica in generation.replicas:
            replica.cancel_draining()  # requests that are held for it would keep the generation from ending
        self.leaving.append(generation)

    def begin_reload(self, old: ConfigVersion, new: ConfigVersion, *, restarts_all: bool) -> None:
        """Makes the generations that can start before the switch. Any other model is loaded after that."""
        if not (old.config.is_plain and new.config.is_plain):
            self._allow_for_unforeseen(new)
        is_one_for_one = len(old.models) == len(new.models) == 1
        for name, plan in new.plans.items():
            old_name = old.config.model.name if is_one_for_one else name
            self.replica_ids.pass_on(old_name, name)
            self.replica_ids.of(name, plan)
            rollout = self.rollouts.get(old_name)
            if rollout:
                has_company = old.config.serves_several or new.config.serves_several
                self._begin_rollout(rollout, new, name, restarts=restarts_all, has_company=has_company)
            elif name not in old.models and new.models[name].model.load == "start" and self._can_arrive(new, name):
                self.arriving.append(self._new_generation(new, name))

    def switch(self) -> None:
        """Makes the generations of the new config the current ones."""
        rollouts = [Rollout(generation, self._host.devices) for generation in self.arriving]
        self.arriving = []
        for rollout in self.rollouts.values():
            if rollout.transitional:
                rollout.switch()
                rollouts.append(rollout)
            else:
                self.leaving.append(rollout.current)
        self.rollouts = {rollout.current.name: rollout for rollout in rollouts}

    def drop_transitional(self, rollout: Rollout) -> None:
        if rollout.transitional:
            self.dying.append(rollout.transitional)
        rollout.drop_transitional()

    def end_reload(self, current: ConfigVersion) -> None:
        """Ends the new generations if there has been no switch, and otherwise the old ones."""
        for rollout in self.rollouts.values():
            self.drop_transitional(rollout)
        for generation in self.arriving:
            self._end(generation)
        self.arriving = []
        self.replica_ids.keep_only(current.plans)
        self.drains.forget_unlisted_gpus(current)
        self._last_loads = {name: state for name, state in self._last_loads.items() if name in current.plans}

    def _allow_for_unforeseen(self, version: ConfigVersion) -> None:
        """Preflight's sums lack what was draining, or has been loaded since it began."""
        unforeseen = [each for each in self.current_generations if each.name not in version.loaded_models]
        for generation in [*unforeseen, *self.leaving]:
            if not generation.error:
                version.crowded.update(claims_of(generation.plan))

    def _begin_rollout(
        self, rollout: Rollout, version: ConfigVersion, name: str, *, restarts: bool, has_company: bool
    ) -> None:
        old = rollout.current
        settings = version.models[name].model
        if old.error and has_company and (settings == old.state.config.model or settings.load == "demand"):
            return  # others may have taken its room, and it must not fail a reload that is not about it
        kept = [] if restarts else old.unconcerned_by(version, name, old.healthy_indexes)
        is_bystander = False
        if has_company and not restarts and not old.weights_changed and not old.error:
            indexes = list(range(len(version.plans[name].replicas)))
            is_bystander = len(old.replicas) == len(indexes) and old.unconcerned_by(version, name, indexes) == indexes
        if is_bystander:
            kept = [replica.index for replica in old.replicas if not replica.error]
        elif not self._has_room(version, name, replacing=rollout):
            return
        rollout.begin(self._new_generation(version, name, old, kept), is_bystander=is_bystander)

    def _can_arrive(self, version: ConfigVersion, name: str) -> bool:
        if version.plans[name].bundle:  # only Ray knows whether it needs the nodes of a model that is removed
            return self.rollouts.keys() <= version.plans.keys()
        return self._has_room(version, name)

    def _has_room(self, version: ConfigVersion, name: str, replacing: Rollout | None = None) -> bool:
        """Beside all other models. A rollout sees to the room of its two generations beside each other."""
        tenants = [rollout.generations for rollout in self.rollouts.values() if rollout is not replacing]
        tenants += [[generation] for generation in [*self.arriving, *self.leaving]]
        taken = []
        for generations in tenants:
            largest: Counter[str] = Counter()
            for generation in generations:
                was_alone = not generation.plan.replicas[0].claim_bytes  # and so has claimed nothing
                plan = version.plans.get(generation.name, generation.plan) if was_alone else generation.plan
                if not generation.error:
                    largest |= claims_of(plan)
            taken.append(largest)
        return not lacking_room(claims_of(version.plans[name]), taken, version.capacity)

    def _new_generation(
        self, version: ConfigVersion, name: str, previous: Generation | None = None, kept: list[int] | None = None
    ) -> Generation:
        self.latest_number += 1
        ids = self.replica_ids.of(name, version.plans[name])
        generation = Generation(self._host, version, name, self.latest_number, ids, previous, kept or ())
        drained = self.drains.under(version)
        for replica in generation.own_replicas:
            if replica.id in drained:
                replica.take_out_of_service()
        return generation

    def _end(self, generation: Generation) -> None:
        generation.end()
        self.dying.append(generation)


def is_finished(generation: Generation, use: RouterUse) -> bool:
    """Whether one that gets no new request has none left that it could finish."""
    cannot_serve = generation.error or generation.why_stranded or generation.has_lost_its_weights
    return bool(cannot_serve) or use.is_done_with(generation.number)


def claims_of(plan: Plan) -> Counter[str]:
    """In a cluster there are none, since Ray finds the room."""
    claims: Counter[str] = Counter()
    for replica in () if plan.bundle else plan.replicas:
        for device in replica.devices:
            claims[device] += replica.claim_bytes or max(1, replica.weight_bytes + replica.cache_bytes)
    return claims
