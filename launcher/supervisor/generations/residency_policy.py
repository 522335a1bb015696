"""What to load and what to unload: a pure function of what each tenant needs and how it is being used.

A tenant is a model or a routed worker. Those that wait for room get it in the order in which they began to wait. To
make room, the longest idle goes first. A busy one has to give way only once it has had its turn: it then gets no new
request, and is unloaded after its last. So two that cannot be loaded together both make progress.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

Claims = Mapping[str, int]
"""Bytes by device."""

_SHORTEST_TURN = 2.0  # seconds
_TURN_PER_SECOND_OF_LOADING = 2.0  # so that at most a third of the time goes to loading
_PAUSE_WITHIN_A_TURN = 0.3  # a client that sends its next request within this has not finished


class Waiting(NamedTuple):
    name: str
    claims: Claims


class Resident(NamedTuple):
    name: str
    claims: Claims
    may_be_unloaded: bool = True
    idle_for: float = 0.0  # 0 while it has requests
    idle_timeout: float | None = None
    loading_took: float = 0.0
    served_for: float = 0.0  # 0 until it is ready

    @property
    def is_overdue(self) -> bool:
        return self.idle_timeout is not None and self.idle_for >= self.idle_timeout

    @property
    def must_give_way(self) -> bool:
        turn = max(_SHORTEST_TURN, self.loading_took * _TURN_PER_SECOND_OF_LOADING)
        return self.may_be_unloaded and (self.idle_for > _PAUSE_WITHIN_A_TURN or self.served_for >= turn)


class Decision(NamedTuple):
    load: list[str]
    unload: list[str]


def decide(
    waiting: Sequence[Waiting], residents: Sequence[Resident], leaving: Sequence[Claims], capacity: Claims
) -> Decision:
    """`leaving` are the claims of what has been unloaded and is not gone yet."""
    decision = Decision(load=[], unload=[resident.name for resident in residents if resident.is_overdue])
    ahead: list[Claims] = []  # of those earlier in the line, whose room nobody else may take
    for tenant in waiting:
        held_now = [*(resident.claims for resident in residents), *leaving, *ahead]
        if not lacking_room(tenant.claims, held_now, capacity):
            decision.load.append(tenant.name)
        else:
            staying = [resident for resident in residents if resident.name not in decision.unload]
            decision.unload.extend(_victims(tenant, staying, ahead, capacity))
        ahead.append(tenant.claims)
    return decision


def lacking_room(claims: Claims, others: Iterable[Claims], capacity: Claims) -> set[str]:
    """The devices on which these claims do not fit beside the others. A tenant that is alone on one always fits."""
    taken: Counter[str] = Counter()
    for other in others:
        taken.update(other)
    shared = claims.keys() & taken.keys() & capacity.keys()
    return {device for device in shared if taken[device] + claims[device] > capacity[device]}


def _victims(tenant: Waiting, residents: Sequence[Resident], ahead: Sequence[Claims], capacity: Claims) -> list[str]:
    """Those that must go to make room. There are none if that would not be enough."""

    def fits_without(gone: Sequence[Resident]) -> bool:
        staying = [resident.claims for resident in residents if resident not in gone]
        return not lacking_room(tenant.claims, [*staying, *ahead], capacity)

    victims = [resident for resident in residents if resident.must_give_way]
    if not fits_without(victims):
        return []
    for spared in sorted(victims, key=lambda resident: (resident.idle_for, -resident.served_for)):
        others = [victim for victim in victims if victim is not spared]
        if fits_without(others):
            victims = others
    return [victim.name for victim in victims]
