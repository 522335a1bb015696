"""A model that needs a place, and what it would claim there for a cache of any size."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from launcher.host.hardware import Gpu
from launcher.preflight.plan.builder import PlanBuilder
from launcher.preflight.plan.cpu import PROCESS_BYTES, cpu_shard_count, wanted_cache_tokens, weight_bytes_of_all_shards
from launcher.preflight.plan.memory import Footprint
from launcher.preflight.plan.placement.ledger import CPU, Claim
from shard_proto.v1.control_pb2 import ReplicaPlan


class UnplacedError(Exception):
    """One model cannot be placed, for the reason in `error`. The others are placed again without it."""

    def __init__(self, model: str, error: Exception) -> None:
        super().__init__(model)
        self.model = model
        self.error = error


@contextmanager
def blaming(model: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UnplacedError(model, error) from error


class Applicant:
    def __init__(self, name: str, builder: PlanBuilder, *, names_its_gpus: bool) -> None:
        """`names_its_gpus` says that the model has `shards.gpus` of its own, and not those of all models."""
        self.name = name
        self.builder = builder
        self.names_its_gpus = names_its_gpus
        self.on_demand = builder.config.model.load == "demand"
        self.generates = not builder.plan.model.HasField("pooling")
        self._footprints: dict[tuple[int, str, str], Footprint] = {}

    @property
    def takes_idle_gpus(self) -> bool:
        return self.generates and not self.on_demand and self.builder.config.shards.replicas == "auto"

    @property
    def useful_tokens(self) -> int:
        return self.builder.useful_cache_tokens if self.cache_may_grow else self.builder.least_cache_tokens

    @property
    def cache_may_grow(self) -> bool:
        return self.builder.config.shards.cache_tokens == "auto"

    def footprint(self, replica: ReplicaPlan, ranks: int | None = None) -> Footprint:
        """With the types of `replica`. Packing asks for the same few again and again."""
        key = (ranks or len(replica.devices), replica.weight_dtype, replica.compute_dtype)
        if key not in self._footprints:
            self._footprints[key] = self.builder.memory.footprint(key[0], self.builder.conditions(replica))
        return self._footprints[key]


@dataclass(eq=False)
class Berth:
    """The place that an applicant has got for a replica on GPUs, or for all of its replicas on the CPU."""

    applicant: Applicant
    replica: ReplicaPlan
    gpus: Sequence[Gpu]
    packed_tokens: int  # the cache that it was sure of when it got the place
    least_claim: int = 0  # that its cards ask of any shard

    def __post_init__(self) -> None:
        builder = self.applicant.builder
        self.needs = self.applicant.footprint(self.replica)
        devices = list(self.replica.devices) if self.gpus else [CPU] * cpu_shard_count(builder)
        self.host_weights = 0 if self.gpus else weight_bytes_of_all_shards(builder, self.replica) // len(devices)
        size = max(self.least_claim, self.size_for(self.packed_tokens))
        self.claim = Claim(self.applicant.name, self.applicant.on_demand, devices, size)

    def size_for(self, cache_tokens: int) -> int:
        """What each shard would take."""
        costliest = self.needs.costliest(cache_tokens)
        if self.gpus:
            return costliest.total(cache_tokens)
        cache_bytes = self.needs.cache_bytes(cache_tokens)
        workspace = costliest.workspace
        if cache_bytes:  # That workspace is for a full batch, which a small cache cannot hold.
            workspace = min(workspace, cache_bytes)
        return PROCESS_BYTES + self.host_weights + cache_bytes + workspace

    @property
    def least_size(self) -> int:
        return max(self.least_claim, self.size_for(self.applicant.builder.least_cache_tokens))

    @property
    def useful_size(self) -> int:
        return self._within_own_budget(self.size_for(self.applicant.useful_tokens))

    @property
    def greatest_size(self) -> int:
        return self._within_own_budget(self.size_for(self._most_tokens))

    @property
    def budget(self) -> int:
        """What each shard may take."""
        return min(self.claim.size, self.greatest_size)

    @property
    def cache_tokens(self) -> int:
        """The largest cache that the claim allows."""
        return bisect_right(range(self._most_tokens + 1), self.budget, key=self.size_for) - 1

    @property
    def _most_tokens(self) -> int:
        """A larger cache would be of little use, and what it leaves is room for a model that a reload adds."""
        builder = self.applicant.builder
        if not self.applicant.cache_may_grow:
            return builder.least_cache_tokens
        if not self.applicant.generates:
            return builder.plan.max_context
        if self.gpus:
            return builder.plan.max_context * builder.plan.max_batch_size
        return wanted_cache_tokens(builder, self.needs)

    def _within_own_budget(self, size: int) -> int:
        return min(size, self.replica.memory_budget) if self.gpus else size
