"""Chooses the GPUs of each model's replicas.

The models with the fewest cards to choose from go first, and of those the largest. They are spread out if they then
still fit, and else packed tightly. Only if that fails too do they make do with less than a useful cache.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import product

from launcher.host.hardware import Gpu
from launcher.preflight.plan.devices import is_mig
from launcher.preflight.plan.gpu import are_alike, distance, gpu_pools, possible_ranks, replica_on
from launcher.preflight.plan.placement.applicant import Applicant, Berth, blaming
from launcher.preflight.plan.placement.ledger import Ledger
from launcher.preflight.plan.settings import given_or

_CacheSizes = Callable[[Applicant], list[int]]
"""The caches that a model tries in turn."""


class Packing:
    def __init__(self, ledger: Ledger, applicants: Sequence[Applicant], *, is_tight: bool) -> None:
        self.ledger = ledger.copy()
        self.berths: list[Berth] = []
        self._applicants = applicants
        self._is_tight = is_tight

    def add(self, applicant: Applicant, cache_sizes: Sequence[int]) -> bool:
        """Whether there was room for as many replicas as the model must have. It gives things up as a lone one does."""
        builder = applicant.builder
        count = given_or(builder.config.shards.replicas, 1)
        pools = gpu_pools(builder, builder.gpus) if any(gpu.busy for gpu in builder.gpus) else [builder.gpus]
        mixings = [False] if all(are_alike(gpu, builder.gpus[0]) for gpu in builder.gpus) else [False, True]
        for tokens, pool, mixed in product(cache_sizes, pools, mixings):
            for ranks in possible_ranks(builder, len(pool)):
                berths = self._find_berths(applicant, pool, ranks, tokens, mixed=mixed)[:count]
                if len(berths) == count:
                    self._enter(berths)
                    return True
        return False

    def add_further_replicas(self, pooling: Sequence[str]) -> None:
        """For `replicas = "auto"`. `pooling` names the models that embed or rerank, which leave a card mostly idle."""
        for applicant in self._applicants:
            if applicant.names_its_gpus and applicant.builder.config.shards.replicas == "auto":
                self._enter(self._further_berths(applicant, applicant.builder.gpus))

        def is_idle(gpu: Gpu, applicant: Applicant) -> bool:
            is_avoided = gpu.busy and applicant.builder.config.shards.gpus == "auto"
            return not is_avoided and all(claim.model in pooling for claim in self.ledger.on(gpu.uuid))

        takers = [applicant for applicant in self._applicants if applicant.takes_idle_gpus]
        while takers:
            applicant = takers.pop(0)
            idle = [gpu for gpu in applicant.builder.gpus if is_idle(gpu, applicant)]
            if berths := self._further_berths(applicant, idle):
                self._enter(berths[:1])
                takers.append(applicant)

    def _further_berths(self, applicant: Applicant, gpus: Sequence[Gpu]) -> list[Berth]:
        own = [berth for berth in self.berths if berth.applicant is applicant]
        used = {uuid for berth in own for uuid in berth.replica.devices}
        others = [gpu for gpu in gpus if gpu.uuid not in used]
        with blaming(applicant.name):
            return self._find_berths(applicant, others, len(own[0].gpus), own[0].packed_tokens, mixed=False)

    def _enter(self, berths: Sequence[Berth]) -> None:
        self.berths += berths
        self.ledger.claims += [berth.claim for berth in berths]

    def _find_berths(
        self, applicant: Applicant, gpus: Sequence[Gpu], ranks: int, tokens: int, *, mixed: bool
    ) -> list[Berth]:
        """As many as these GPUs have room for, with no card in common, and the best first."""
        candidates = [gpu for gpu in gpus if ranks == 1 or not is_mig(gpu)]
        sizes = {gpu.uuid: self._size_if_it_fits(applicant, [gpu], ranks, tokens) for gpu in candidates}
        order = {gpu.uuid: self._preference(applicant, gpu, sizes[gpu.uuid]) for gpu in candidates}
        left = sorted((gpu for gpu in candidates if sizes[gpu.uuid]), key=lambda gpu: order[gpu.uuid])
        berths = []
        while left:
            first = left.pop(0)
            peers = [gpu for gpu in left if mixed or are_alike(gpu, first)]
            peers.sort(key=lambda gpu: (order[gpu.uuid], distance(first, gpu)))
            group = [first, *peers[: ranks - 1]]
            if len(group) == ranks and self._size_if_it_fits(applicant, group, ranks, tokens):
                left = [gpu for gpu in left if gpu not in group]
                replica = replica_on(applicant.builder, group)
                berths.append(Berth(applicant, replica, group, tokens, self.ledger.least_claim(replica.devices)))
        return berths

    def _size_if_it_fits(self, applicant: Applicant, gpus: list[Gpu], ranks: int, tokens: int) -> int:
        """What a shard would claim on each of these cards, or 0 if one has no room for that."""
        replica = replica_on(applicant.builder, gpus)
        rooms = [self.ledger.room(gpu.uuid, on_demand=applicant.on_demand) for gpu in gpus]
        room = min(replica.memory_budget, *rooms)
        if applicant.footprint(replica, 1).weights > ranks * room:  # This saves adding up each rank's weights.
            return 0
        size = applicant.footprint(replica, ranks).costliest(tokens).total(tokens)
        return size if size <= room and self.ledger.least_claim(replica.devices) <= min(rooms) else 0

    def _preference(self, applicant: Applicant, gpu: Gpu, size: int) -> tuple[int, ...]:
        """The lowest is best. Rooms count in whole gibibytes, so that a few bytes do not outweigh a closer link."""
        ledger = self.ledger
        if self._is_tight:
            return (ledger.room(gpu.uuid, on_demand=False) >> 30,)
        room = ledger.room_beside_all(gpu.uuid)
        takes_turns = room < size
        rivals = len(ledger.by_model(gpu.uuid, on_demand=True)) if takes_turns else 0
        major, minor = gpu.capability
        return takes_turns, rivals, not self._keeps_a_card_idle(applicant, gpu), -(room >> 30), -major, -minor

    def _keeps_a_card_idle(self, applicant: Applicant, gpu: Gpu) -> bool:
        """Models that embed or rerank gather on one card, if another model could use the cards that this leaves."""
        if applicant.generates or not any(each.takes_idle_gpus for each in self._applicants):
            return False
        return any(not berth.applicant.generates and gpu.uuid in berth.replica.devices for berth in self.berths)


def pack(ledger: Ledger, applicants: Sequence[Applicant]) -> Packing | None:
    """Places all of them beside the claims in `ledger`, or none."""
    in_order = sorted(applicants, key=_difficulty, reverse=True)
    for cache_sizes, is_tight in product((_useful, _largest_that_fits, _least), (False, True)):
        packing = Packing(ledger, applicants, is_tight=is_tight)
        if all(_add_each(packing, in_order, cache_sizes)):
            return packing
    return None


def _add_each(packing: Packing, applicants: Sequence[Applicant], cache_sizes: _CacheSizes) -> Iterator[bool]:
    for applicant in applicants:
        with blaming(applicant.name):
            has_fitted = packing.add(applicant, cache_sizes(applicant))
        yield has_fitted


def _difficulty(applicant: Applicant) -> tuple[int, int]:
    builder = applicant.builder
    with blaming(applicant.name):
        whole = applicant.footprint(replica_on(builder, [builder.gpus[0]]), 1)
    return -len(builder.gpus), whole.costliest(applicant.useful_tokens).total(applicant.useful_tokens)


def _useful(applicant: Applicant) -> list[int]:
    return [applicant.useful_tokens]


def _largest_that_fits(applicant: Applicant) -> list[int]:
    least = applicant.builder.least_cache_tokens
    sizes = [applicant.useful_tokens]
    while sizes[-1] > least:
        sizes.append(max(least, sizes[-1] // 2))
    return sizes


def _least(applicant: Applicant) -> list[int]:
    return [applicant.builder.least_cache_tokens]
