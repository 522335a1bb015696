"""From each model's needs to all the plans."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field

from launcher.config import Config
from launcher.host.hardware import Gpu, Hardware
from launcher.preflight.plan import reload_room
from launcher.preflight.plan.builder import PlanBuilder, adapter_bytes
from launcher.preflight.plan.cpu import PROCESS_BYTES, add_cpu_replicas, cpu_replica
from launcher.preflight.plan.devices import takes_one_process
from launcher.preflight.plan.gpu import STANDBY_SHARE_OF_BUDGET, Candidate, add_replicas, usable_bytes
from launcher.preflight.plan.make import finish_plan, plan_alone
from launcher.preflight.plan.placement.applicant import Applicant, Berth, UnplacedError, blaming
from launcher.preflight.plan.placement.growth import grow_caches
from launcher.preflight.plan.placement.ledger import CPU, Claim, Ledger
from launcher.preflight.plan.placement.no_room import no_room
from launcher.preflight.plan.placement.packing import pack
from launcher.preflight.plan.placement.running import Running, claims_of, kept_plan
from launcher.preflight.plan.settings import given_or
from launcher.wording import size
from shard_proto.v1.control_pb2 import Plan, ReplicaPlan

_UNPLANNED_SHARE_OF_RESERVE = 0.25  # Adapters that a reload adds may take this much of a card's reserve unremarked.


@dataclass
class Placement:
    """By name, each model that was to be placed has a plan or an error. The rest is as in `PreflightResult`."""

    plans: dict[str, Plan] = field(default_factory=dict)
    errors: dict[str, Exception] = field(default_factory=dict)
    capacity: dict[str, int] = field(default_factory=dict)
    crowded: list[str] = field(default_factory=list)


def place_models(
    config: Config, hardware: Hardware, builders: Mapping[str, PlanBuilder], running: Running
) -> Placement:
    """`builders` has the models that have passed their checks. In a reload, `hardware` is without our shards."""
    errors: dict[str, Exception] = {}
    while True:
        left = {name: builder.for_a_trial() for name, builder in builders.items() if name not in errors}
        try:
            placement = _Attempt(config, hardware, left, running).place()
        except UnplacedError as unplaced:
            errors[unplaced.model] = unplaced.error
        else:
            placement.errors = errors
            return placement


class _Attempt:
    """Places all of some models, or raises `UnplacedError` for one of them."""

    def __init__(
        self, config: Config, hardware: Hardware, builders: Mapping[str, PlanBuilder], running: Running
    ) -> None:
        self._config = config
        self._hardware = hardware
        self._builders = builders
        self._running = running
        self._models = {model.name: model for model in config.models}
        matches = {model.name: running.predecessor(model, config) for model in config.models}
        self._predecessors = {name: old for name, old in matches.items() if old}
        self._kept = dict(self._unconcerned_plans())
        self._ledger = Ledger({}, ())

    def place(self) -> Placement:
        if self._is_alone():
            return self._place_alone()
        self._open_ledger()
        self._enter_running_models()
        applicants = self._applicants()
        berths = self._berths_on_gpus([each for each in applicants if each.builder.gpus])
        berths += self._berths_on_the_cpu([each for each in applicants if not each.builder.gpus])
        grow_caches(self._ledger, berths)

        plans = dict(self._kept)
        for applicant in applicants:
            with blaming(applicant.name):
                plans[applicant.name] = _plan_of(applicant, [each for each in berths if each.applicant is applicant])
        for name, plan in plans.items():
            if plan.device == "cuda":
                self._note_neighbours(plan, self._builders[name].gpus)
        return Placement(plans, capacity=self._ledger.capacity, crowded=self._crowded())

    def _unconcerned_plans(self) -> Iterator[tuple[str, Plan]]:
        for name, builder in self._builders.items():
            if old := self._predecessors.get(name):
                with blaming(name):
                    plan = kept_plan(old, self._config.only(self._models[name]), builder)
                if plan:
                    yield name, plan

    def _is_alone(self) -> bool:
        """A lone model is planned afresh, unless that would give it another plan than its running shards have."""
        if len(self._models) > 1:
            return False
        if not self._kept or self._config == self._running.config:
            return True
        ((name, plan),) = self._kept.items()
        has_other_adapters = adapter_bytes(plan) != adapter_bytes(self._predecessors[name].plan)
        return not self._running.result.capacity and not has_other_adapters

    def _place_alone(self) -> Placement:
        placement = Placement()
        for name, builder in self._builders.items():
            with blaming(name):
                plan = plan_alone(builder)
            placement.plans[name] = plan
            if old_plans := list(self._running.plans.values()):
                placement.crowded = reload_room.crowded(self._running.hardware, old_plans, plan)
        return placement

    def _open_ledger(self) -> None:
        """A model's own `gpu_memory_fraction` limits that model. That of [shards] limits all of them together."""
        capacity: dict[str, int] = {}
        for builder in self._builders.values():
            fraction = max(self._config.shards.gpu_memory_fraction, builder.config.shards.gpu_memory_fraction)
            for gpu in builder.gpus:
                capacity[gpu.uuid] = max(capacity.get(gpu.uuid, 0), usable_bytes(gpu, fraction))
        exclusive = {gpu.uuid for gpu in self._hardware.gpus if takes_one_process(gpu, self._hardware)}
        self._ledger = Ledger(capacity, exclusive)

    def _enter_running_models(self) -> None:
        ledger = self._ledger
        for plan in self._kept.values():
            for replica in plan.replicas:
                replica.claim_bytes = max(replica.claim_bytes, ledger.least_claim(replica.devices))
        now_always_loaded = []
        for name, old in self._predecessors.items():
            on_demand = self._models[name].load == "demand"
            if name not in self._builders:  # Its new config has a problem, so it may go on under the old one.
                ledger.claims += claims_of(name, old.plan, on_demand=old.on_demand)
            elif name in self._kept and old.on_demand and not on_demand:
                now_always_loaded.append(name)
            elif name in self._kept:
                ledger.claims += claims_of(name, self._kept[name], on_demand=on_demand)
        self._update_host_capacity()
        for name in now_always_loaded:
            claims = claims_of(name, self._kept[name], on_demand=False)
            if ledger.has_room_for(claims):
                ledger.claims += claims
            else:
                del self._kept[name]
        for name, plan in self._kept.items():
            self._claim_for_new_adapters(name, plan)

    def _update_host_capacity(self) -> None:
        """The launcher and the router, the spares, and the shards on GPUs take host memory without any claim."""
        ledger = self._ledger
        on_the_cpu = [builder for builder in self._builders.values() if not builder.gpus]
        if on_the_cpu or ledger.on(CPU):
            on_gpus = [len(claim.devices) for claim in ledger.claims if CPU not in claim.devices]
            ranks = [given_or(builder.config.shards.tensor_parallel, 1) for builder in on_the_cpu]
            spares = self._config.supervisor.spares * max([1, *on_gpus, *ranks])
            ledger.capacity[CPU] = max(0, self._hardware.usable_memory - PROCESS_BYTES * (1 + spares + sum(on_gpus)))
        ledger.allow_for_claims()

    def _claim_for_new_adapters(self, name: str, plan: Plan) -> None:
        """The running shards keep their caches, so added adapters must live on what is left."""
        added = adapter_bytes(plan) - adapter_bytes(self._predecessors[name].plan)
        if added <= 0:
            return
        ledger = self._ledger
        claims = [claim for claim in ledger.claims if claim.model == name]
        others = Ledger(ledger.capacity, ledger.exclusive, [claim for claim in ledger.claims if claim.model != name])
        for claim in claims:
            claim.size += added // len(claim.devices)
        if others.has_room_for(claims):
            for claim, replica in zip(claims, plan.replicas, strict=True):
                replica.claim_bytes = claim.size
            return
        for claim, replica in zip(claims, plan.replicas, strict=True):
            claim.size = replica.claim_bytes
        smallest_card = min((gpu.memory_total for gpu in self._builders[name].gpus), default=0)
        reserve = smallest_card * (1 - plan.gpu_memory_fraction)
        if added // len(claims[0].devices) > reserve * _UNPLANNED_SHARE_OF_RESERVE:
            plan.warnings.append(
                f"the added adapters take {size(added)}, which the running caches have not left free; "
                "restart the launcher to make room for them"
            )

    def _applicants(self) -> list[Applicant]:
        """Where room is short, it goes to the running models, then to those that load at the start, then by order."""
        applicants = [
            Applicant(name, builder, names_its_gpus=builder.config.shards.gpus != self._config.shards.gpus)
            for name, builder in self._builders.items()
            if name not in self._kept
        ]
        return sorted(applicants, key=lambda each: (each.name not in self._predecessors, each.on_demand))

    def _berths_on_gpus(self, applicants: Sequence[Applicant]) -> list[Berth]:
        packing = pack(self._ledger, applicants)
        if packing is None:
            raise self._first_without_room(applicants)
        pooling = [name for name, builder in self._builders.items() if builder.plan.model.HasField("pooling")]
        packing.add_further_replicas(pooling)
        self._ledger = packing.ledger
        return packing.berths

    def _first_without_room(self, applicants: Sequence[Applicant]) -> UnplacedError:
        def is_too_many(count: int) -> bool:
            return pack(self._ledger, applicants[:count]) is None

        fitting = bisect_left(range(len(applicants)), True, key=is_too_many) - 1
        packing = pack(self._ledger, applicants[:fitting])
        assert packing
        for berth in packing.berths:
            berth.claim.size = berth.least_size
        return self._without_room(applicants[fitting], packing.ledger)

    def _berths_on_the_cpu(self, applicants: Sequence[Applicant]) -> list[Berth]:
        self._update_host_capacity()
        ledger = self._ledger
        berths = []
        for index, applicant in enumerate(applicants):
            fair_share = ledger.room_beside_all(CPU) // (len(applicants) - index)
            with blaming(applicant.name):
                replica = cpu_replica(applicant.builder, fair_share)
                berth = Berth(applicant, replica, (), applicant.builder.least_cache_tokens)
            if not ledger.has_room_for([berth.claim]):
                raise self._without_room(applicant, ledger)
            ledger.claims.append(berth.claim)
            berths.append(berth)
        return berths

    def _without_room(self, applicant: Applicant, ledger: Ledger) -> UnplacedError:
        with blaming(applicant.name):
            return UnplacedError(applicant.name, no_room(applicant, ledger, self._kept))

    def _note_neighbours(self, plan: Plan, usable: Sequence[Gpu]) -> None:
        gpus = {gpu.uuid: gpu for gpu in usable}
        for replica in plan.replicas:
            replica.shared = any(gpus[uuid].busy or len(self._ledger.on(uuid)) > 1 for uuid in replica.devices)
            like = gpus[replica.devices[0]]
            replica.standby[:] = [gpu.uuid for gpu in usable if self._can_stand_in(gpu, like, replica)]

    def _can_stand_in(self, gpu: Gpu, like: Gpu, replica: ReplicaPlan) -> bool:
        """It must be able to take all the models of a card that fails."""
        ledger = self._ledger
        if gpu.busy or ledger.on(gpu.uuid) or gpu.capability != like.capability:
            return False
        if replica.shared and gpu.uuid in ledger.exclusive:
            return False
        needed = max(ledger.capacity[uuid] for uuid in replica.devices)
        return ledger.capacity[gpu.uuid] >= needed * STANDBY_SHARE_OF_BUDGET

    def _crowded(self) -> list[str]:
        """The devices on which the shards that this reload starts do not fit beside all that is loaded now."""
        ledger = self._ledger
        restarts_all = self._config == self._running.config
        starting = []
        for claim in ledger.claims:
            old = self._predecessors.get(claim.model)
            is_loaded = old is not None and old.is_loaded
            will_load = not claim.on_demand or is_loaded
            is_new = restarts_all or claim.model not in self._kept or not is_loaded
            if will_load and is_new and claim.model in self._builders:
                starting.append(claim)
        loaded = Ledger(ledger.capacity, ledger.exclusive, list(self._loaded_claims()))
        both = Ledger(ledger.capacity, ledger.exclusive, [*loaded.claims, *starting])
        devices = dict.fromkeys(device for claim in starting for device in claim.devices)
        return [device for device in devices if loaded.on(device) and both.is_overfull(device)]

    def _loaded_claims(self) -> Iterator[Claim]:
        broken = {gpu.uuid for gpu in self._hardware.gpus if gpu.error or gpu.retired_after}
        for name, old_plan in self._running.plans.items():
            if name in self._running.loaded:
                plan = deepcopy(self._kept.get(name, old_plan))
                for replica in plan.replicas:
                    if broken.intersection(replica.devices):  # It may have moved to any of these.
                        replica.devices.extend(replica.standby)
                yield from claims_of(name, plan, on_demand=False)


def _plan_of(applicant: Applicant, berths: Sequence[Berth]) -> Plan:
    builder = applicant.builder
    for berth in berths:
        berth.replica.claim_bytes = berth.claim.size
    if builder.gpus:
        layout = [Candidate(list(berth.gpus), berth.replica, berth.cache_tokens) for berth in berths]
        for berth in berths:
            berth.replica.memory_budget = berth.budget
        add_replicas(builder, layout)
    else:
        add_cpu_replicas(builder, berths[0].replica, berths[0].cache_tokens)
    return finish_plan(builder)
