"""The owner of the host's devices: who is on which, which are retired, and who is in whose way.

Preflight chooses the devices of each replica, and its standby GPUs. Every change after that is made here.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from launcher.supervisor.processes.clock import Clock
from launcher.supervisor.recovery.gpu_health import GpuHealth
from shard_proto.causes import Cause
from shard_proto.child import EXIT_TEMPORARY
from shard_proto.v1.control_pb2 import Failure, ReplicaPlan


@dataclass(eq=False)
class Placement:
    """The devices of one replica. Only the allocator changes it."""

    generation: int
    devices: list[str]  # by rank
    standby: tuple[str, ...]  # unused GPUs that could take a retired one's place
    shared: bool  # with another tenant
    crowded: frozenset[str]  # devices that have no room for this generation beside the one before it


class DeviceAllocator:
    """Keeps its accounts by the number of the config, `generation` in /status.

    Each config has a monitor of its own. A retired GPU stays so for all of them, since only a reset mends it.
    """

    def __init__(self, clock: Clock) -> None:
        self.retired: dict[str, str] = {}  # by UUID, why
        self.drained: set[str] = set()  # the GPUs that the operator has taken out of service; `Drains` keeps this
        self._successors: dict[str, str] = {}  # by retired GPU, the one that has taken its place
        self._clock = clock
        self._health: dict[int, GpuHealth] = {}
        self._placements: list[Placement] = []

    def open(self, generation: int) -> None:
        self._health[generation] = GpuHealth(self._clock, self.retired)

    def close(self, generation: int) -> None:
        del self._health[generation]
        self._placements = [placement for placement in self._placements if placement.generation != generation]

    def health(self, generation: int) -> GpuHealth:
        return self._health[generation]

    def place(self, generation: int, replica_plan: ReplicaPlan, crowded: Iterable[str]) -> Placement:
        placement = Placement(
            generation, list(replica_plan.devices), tuple(replica_plan.standby), replica_plan.shared, frozenset(crowded)
        )
        self._placements.append(placement)
        return placement

    def release(self, placements: Iterable[Placement]) -> None:
        released = set(placements)
        self._placements = [placement for placement in self._placements if placement not in released]

    def in_each_others_way(self, one: Placement, other: Placement) -> bool:
        """Whether two replicas of different generations cannot run at the same time."""
        newer = max(one, other, key=lambda placement: placement.generation)
        return bool(newer.crowded & set(one.devices) & set(other.devices))

    def with_successors(self, gpus: Iterable[str]) -> set[str]:
        """These, and those that have taken their places."""
        found = set(gpus)
        for retired, successor in self._successors.items():  # oldest first, so a successor's own comes later
            if retired in found:
                found.add(successor)
        return found

    def has_retired_gpu(self, placement: Placement) -> bool:
        return any(device in self.retired for device in placement.devices)

    def promote_standby(self, placement: Placement) -> None:
        """Replaces the retired GPUs of a replica that is about to start, as far as free ones go."""
        for rank, device in enumerate(placement.devices):
            standby = self._standby_for(device, placement) if device in self.retired else None
            if standby:
                placement.devices[rank] = standby
                self._successors[device] = standby

    def check_device(self, placement: Placement, rank: int, *, serving: bool) -> Failure | None:
        """Why the shard of this rank must go, if it must."""
        health = self.health(placement.generation)
        device = placement.devices[rank]
        if device in self.retired:
            summary = f"{device} is retired after {self.retired[device]}"
            if self._standby_for(device, placement):
                return Failure(cause=Cause.GPU_FAULT, summary=f"{summary}, and another takes over")
            return Failure(cause=Cause.GPU_FAULT, summary=f"{summary}, and no other is free", exit_code=EXIT_TEMPORARY)
        fault = health.take_fault(device)
        # An Xid names no process. On a shared card, a fault of our own shows as a CUDA error anyway.
        if fault and serving and not placement.shared:
            return Failure(cause=Cause.GPU_FAULT, summary=f"{fault} on {device}")
        return None

    def _standby_for(self, retired: str, placement: Placement) -> str | None:
        """The models that shared a card move to the same one."""
        successor = self._successors.get(retired)
        unavailable = {*self.retired, *self.drained}
        if successor in placement.standby and successor not in (*unavailable, *placement.devices):
            return successor
        for other in self._placements:
            if other.generation >= placement.generation:  # those of an older config are about to go
                unavailable.update(other.devices)
        return next((device for device in placement.standby if device not in unavailable), None)
