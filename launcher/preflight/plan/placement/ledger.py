"""The accounts of the devices' memory.

The models that load at the start must fit together, also beside any one model that loads on demand.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

CPU = "cpu"


@dataclass(eq=False)
class Claim:
    """What some like shards of one model take: those of a replica on GPUs, or all of them on the CPU."""

    model: str
    on_demand: bool
    devices: Sequence[str]  # by shard
    size: int  # for each shard, in bytes


class Ledger:
    def __init__(self, capacity: Mapping[str, int], exclusive: Collection[str], claims: Sequence[Claim] = ()) -> None:
        """The `exclusive` devices take one process at a time."""
        self.capacity = dict(capacity)
        self.exclusive = exclusive
        self.claims = list(claims)

    def copy(self) -> "Ledger":
        return Ledger(self.capacity, self.exclusive, self.claims)

    def on(self, device: str) -> list[Claim]:
        return [claim for claim in self.claims if device in claim.devices]

    def by_model(self, device: str, *, on_demand: bool) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for claim in self.on(device):
            if claim.on_demand == on_demand:
                sizes[claim.model] += claim.size * claim.devices.count(device)
        return sizes

    def load(self, device: str) -> int:
        """The most that must fit at once."""
        largest_on_demand = max(self.by_model(device, on_demand=True).values(), default=0)
        return self.by_model(device, on_demand=False).total() + largest_on_demand

    def room(self, device: str, *, on_demand: bool) -> int:
        """The most that one more model could claim. Those that load on demand make way for each other."""
        taken = self.by_model(device, on_demand=False).total() if on_demand else self.load(device)
        return self._left(device, taken)

    def room_beside_all(self, device: str) -> int:
        """The most that one more model could claim without ever having to take turns."""
        return self._left(device, self._total(device))

    def is_overfull(self, device: str) -> bool:
        """If all of its models were loaded at once."""
        is_shared = len(self.on(device)) > 1
        return (is_shared and device in self.exclusive) or self._total(device) > self.capacity[device]

    def has_room_for(self, claims: Sequence[Claim]) -> bool:
        """`claims` are those of one model."""
        own = Ledger(self.capacity, self.exclusive, claims)
        return all(
            own.load(device) <= self.room(device, on_demand=claim.on_demand)
            for claim in claims
            for device in claim.devices
        )

    def allow_for_claims(self) -> None:
        """Running shards have their memory, even if less is on offer now."""
        for device in {device for claim in self.claims for device in claim.devices}:
            self.capacity[device] = max(self.capacity.get(device, 0), self.load(device))

    def least_claim(self, devices: Iterable[str]) -> int:
        """The supervisor only adds claims up. So that no two fit on an exclusive card, each is more than half of it."""
        exclusive = [self.capacity.get(device, 0) for device in devices if device in self.exclusive]
        return max(exclusive) // 2 + 1 if exclusive else 0

    def _total(self, device: str) -> int:
        return sum(claim.size * claim.devices.count(device) for claim in self.on(device))

    def _left(self, device: str, taken: int) -> int:
        if taken and device in self.exclusive:
            return 0
        return max(0, self.capacity[device] - taken)
