"""Divides the memory that is left among the caches, in equal parts.

First every cache grows to a useful size, even if models that load on demand must take turns for that. Beyond it, no
cache grows at the price of a turn.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

from launcher.preflight.plan.placement.applicant import Berth
from launcher.preflight.plan.placement.ledger import CPU, Claim, Ledger


class _Limit(NamedTuple):
    """Some shards that must fit on a device together."""

    shards: list[Claim]  # a claim comes once for each
    capacity: int

    @property
    def left(self) -> int:
        return self.capacity - sum(claim.size for claim in self.shards)


def grow_caches(ledger: Ledger, berths: Sequence[Berth]) -> None:
    devices = {device for berth in berths for device in berth.claim.devices}
    for berth in berths:
        berth.claim.size = berth.least_size

    one_at_a_time = [_limit(ledger, device, company) for device in devices for company in _each_alone(ledger, device)]
    _grow_evenly({berth.claim: berth.useful_size for berth in berths}, one_at_a_time)

    limits = []
    for device in devices:
        for company in {*_each_alone(ledger, device), *_companies(ledger, device)}:
            limit = _limit(ledger, device, company)
            # As with a lone model, half of the host's memory stays free: workers and the page cache need some too.
            stays_free = max(0, limit.left) // 2 if device == CPU else 0
            limits.append(_Limit(limit.shards, limit.capacity - stays_free))
    _grow_evenly({berth.claim: berth.greatest_size for berth in berths}, limits)


def _each_alone(ledger: Ledger, device: str) -> list[frozenset[str]]:
    return [frozenset(), *(frozenset([model]) for model in ledger.by_model(device, on_demand=True))]


def _companies(ledger: Ledger, device: str) -> Iterator[frozenset[str]]:
    """Sets of models on demand that fit together now. Each pair that does is joined by as many others as can be."""
    if device in ledger.exclusive:
        return
    sizes = ledger.by_model(device, on_demand=True)
    room = ledger.room(device, on_demand=True)
    smallest_first = sorted(sizes, key=lambda model: sizes[model])
    for pair in combinations_with_replacement(smallest_first, 2):
        company = set(pair)
        left = room - sum(sizes[model] for model in company)
        if left < 0:
            continue
        for model in smallest_first:
            if model not in company and sizes[model] <= left:
                company.add(model)
                left -= sizes[model]
        yield frozenset(company)


def _limit(ledger: Ledger, device: str, company: frozenset[str]) -> _Limit:
    """For the models that load at the start, beside those on demand that are in `company`."""
    claims = [claim for claim in ledger.on(device) if not claim.on_demand or claim.model in company]
    return _Limit([claim for claim in claims for each in claim.devices if each == device], ledger.capacity[device])


def _grow_evenly(goals: Mapping[Claim, int], limits: Sequence[_Limit]) -> None:
    """All claims grow at one pace. Each stops at its goal, or when a limit that it is part of is reached."""
    growing = {claim for claim, goal in goals.items() if claim.size < goal}
    while growing:
        steps = {claim: goals[claim] - claim.size for claim in growing}
        for limit in limits:
            shards = [claim for claim in limit.shards if claim in growing]
            for_each = max(0, limit.left) // max(1, len(shards))
            for claim in shards:
                steps[claim] = min(steps[claim], for_each)
        step = min(steps.values())
        for claim in growing:
            claim.size += step
        growing = {claim for claim in growing if steps[claim] > step}
