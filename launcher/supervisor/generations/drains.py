"""Which replicas the operator has drained, and which GPUs that takes out of service.

On a GPU it is the card that is drained, since a reload can give it to a replica with another id, or to another model.
On the CPU and in a cluster, there is only the id to go by.
"""

from collections.abc import Iterator

from launcher.supervisor.generations.config_version import ConfigVersion
from launcher.supervisor.generations.replica_ids import ReplicaIds
from launcher.supervisor.recovery.allocator import DeviceAllocator
from shard_proto.v1.control_pb2 import Plan


class Drains:
    def __init__(self, replica_ids: ReplicaIds, devices: DeviceAllocator) -> None:
        self.drained: dict[int, set[str]] = {}  # by its id under the current config, the GPUs that each was drained for
        self._replica_ids = replica_ids
        self._devices = devices

    def add(self, number: int, version: ConfigVersion) -> None:
        self.drained[number] = self._planned_gpus(version)[number]
        self._take_out_of_service(version)

    def remove(self, number: int, version: ConfigVersion) -> None:
        if number in self.drained:
            self._devices.drained -= self.drained.pop(number) | self._planned_gpus(version)[number]

    def under(self, version: ConfigVersion) -> dict[int, set[str]]:
        """What `drained` is under this config, which may be the one that a reload brings."""
        drained = {}
        for name, plan in version.plans.items():
            own = [self.drained.get(number, ()) for number in self._replica_ids.all_of(name)]
            barred = self._devices.drained.union(*own)
            for number, gpus in self._gpus_by_id(name, plan):
                if number in self.drained and not self.drained[number]:  # it had no GPU when it was drained
                    drained[number] = gpus
                elif gpus & barred:
                    drained[number] = gpus & barred
        return drained

    def switch_to(self, version: ConfigVersion) -> None:
        self.drained = self.under(version)
        self._take_out_of_service(version)

    def forget_unlisted_gpus(self, version: ConfigVersion) -> None:
        """Once no other config is left that could use them. To list one again is to ask for it."""
        if all(config.shards.gpus != "auto" for config in version.models.values()):
            self._devices.drained &= version.gpus

    def objection_to(self, version: ConfigVersion) -> str | None:
        """Why a reload must not bring this config, if so."""
        drained = self.under(version)
        for name, plan in version.plans.items():
            ids = self._replica_ids.of(name, plan)
            if drained.keys() >= set(ids):
                problem = f"every replica that {name} would have is drained"
                if gpus := drained[ids[0]]:
                    return f"{problem}; choose other cards with shards.gpus, or {self._how_to_resume(min(gpus))}"
                return f"{problem}; run `launcher resume {ids[0]}` first"
        for worker in version.workers:
            for gpu in self._devices.drained.intersection(worker.gpus or ()):
                return f"worker {worker.config.name} would use a drained card; {self._how_to_resume(gpu)}"
        return None

    def other_users(self, number: int, version: ConfigVersion) -> list[str]:
        """What may still run on the GPUs of this drained replica, in words."""
        gpus = self.drained.get(number, set())
        return [user for user, used in self._users(version) if used & gpus]

    def _how_to_resume(self, gpu: str) -> str:
        for number, gpus in self.drained.items():
            if gpu in gpus:
                return f"put {gpu} back into service with `launcher resume {number}`"
        return f"put {gpu} back into service by a reload that leaves it out of shards.gpus, and then this one"

    def _take_out_of_service(self, version: ConfigVersion) -> None:
        """A GPU that several share stays in service until all of them are drained."""
        in_use = {gpu for _, gpus in self._users(version) for gpu in gpus}
        for gpus in self.drained.values():
            self._devices.drained |= gpus - in_use

    def _users(self, version: ConfigVersion) -> Iterator[tuple[str, set[str]]]:
        """Each replica that is not drained, loaded or not, and each worker, with its GPUs."""
        for name, plan in version.plans.items():
            for number, gpus in self._gpus_by_id(name, plan):
                if number not in self.drained:
                    yield f"replica {number} of {name}", gpus
        for worker in version.workers:
            yield f"worker {worker.config.name}", set(worker.gpus or ())

    def _planned_gpus(self, version: ConfigVersion) -> dict[int, set[str]]:
        return dict(each for name, plan in version.plans.items() for each in self._gpus_by_id(name, plan))

    def _gpus_by_id(self, name: str, plan: Plan) -> Iterator[tuple[int, set[str]]]:
        is_on_local_gpus = plan.device == "cuda" and not plan.bundle
        for number, replica in zip(self._replica_ids.of(name, plan), plan.replicas, strict=True):
            yield number, self._devices.with_successors(replica.devices) if is_on_local_gpus else set()
