"""Lays a model out on GPUs: the fewest cards per replica that hold it, and as many replicas as that allows."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from launcher.errors import StartError
from launcher.host.hardware import Gpu
from launcher.preflight.plan.builder import PlanBuilder
from launcher.preflight.plan.devices import is_mig
from launcher.preflight.plan.settings import given_or
from launcher.preflight.plan.shortfall import Shortfall
from launcher.wording import size
from shard_kernels.selection import Target
from shard_proto.v1.control_pb2 import ReplicaPlan

_VOLTA = (7, 0)
_AMPERE = (8, 0)
_UNKNOWN_DISTANCE = 100  # It is farther than any that NVML reports.
_SHM_FOR_NCCL = 1 << 30
STANDBY_SHARE_OF_BUDGET = 0.99  # Like cards differ a little in free memory.


class Candidate(NamedTuple):
    """A replica on some GPUs, with its types and memory budget chosen, and the cache that would fit there."""

    gpus: list[Gpu]
    replica: ReplicaPlan
    cache_tokens: int


_Layout = list[Candidate]
"""Candidates with the same number of ranks and no GPU in common, those on the best cards first."""


def plan_gpus(builder: PlanBuilder, gpus: Sequence[Gpu]) -> None:
    """Adds the replicas to the plan."""
    plan = builder.plan
    layout = _best_layout(builder, gpus)
    used = {gpu.uuid for candidate in layout for gpu in candidate.gpus}
    unused = [gpu for gpu in gpus if gpu.uuid not in used]
    for candidate in layout:
        candidate.replica.standby.extend(gpu.uuid for gpu in unused if _can_stand_in(builder, gpu, candidate))
    add_replicas(builder, layout)
    if builder.config.shards.replicas == "auto":
        for gpu in unused:
            reason = "another job is on it" if gpu.busy else "it is left over"
            plan.notes.append(f"{gpu} is not used: {reason}")


def add_replicas(builder: PlanBuilder, layout: _Layout) -> None:
    plan = builder.plan
    for candidate in layout:
        plan.replicas.append(_complete_replica(builder, candidate))
        plan.warnings.extend(_replica_warnings(builder, candidate))
    shm_free = builder.hardware.shm_free
    uses_nccl = len(layout[0].gpus) > 1
    if uses_nccl and shm_free is not None and shm_free < _SHM_FOR_NCCL:
        plan.warnings.append(f"/dev/shm has only {size(shm_free)}, and NCCL may need 1 GB; give Docker --shm-size=1g")


def _complete_replica(builder: PlanBuilder, candidate: Candidate) -> ReplicaPlan:
    replica = candidate.replica
    weakest = min(gpu.capability for gpu in candidate.gpus)
    builder.choose_backends(replica, Target("cuda", capability=weakest))
    builder.size_cache(replica, candidate.cache_tokens)
    replica.shared = any(gpu.busy for gpu in candidate.gpus)
    return replica


def _can_stand_in(builder: PlanBuilder, gpu: Gpu, candidate: Candidate) -> bool:
    """Whether this GPU could replace a failed one of the replica without a new plan."""
    if gpu.busy or gpu.capability != candidate.gpus[0].capability:
        return False
    return _memory_budget(builder, gpu) >= candidate.replica.memory_budget * STANDBY_SHARE_OF_BUDGET


def _replica_warnings(builder: PlanBuilder, candidate: Candidate) -> Iterator[str]:
    for gpu in candidate.gpus:
        if gpu.busy:
            yield f"{gpu} is shared with another job, which can take its memory"
    spec = builder.catalog.spec
    if builder.config.model.dtype == "float16" and not spec.float16_safe:
        yield f"{spec.family} models overflow in float16; prefer model.dtype = auto"


def _best_layout(builder: PlanBuilder, gpus: Sequence[Gpu]) -> _Layout:
    """What it gives up first is few ranks, then like cards, then cards without other jobs, and last a useful cache."""
    asked_replicas = builder.config.shards.replicas
    replica_count = given_or(asked_replicas, 1)
    rank_counts = possible_ranks(builder, len(gpus))
    fewest_gpus = rank_counts[0] * replica_count
    if fewest_gpus > len(gpus):
        raise StartError(
            f"{replica_count} replicas of {rank_counts[0]} ranks need {fewest_gpus} GPUs, but {len(gpus)} are usable"
        )

    cache_sizes = (builder.useful_cache_tokens, builder.least_cache_tokens)
    for cache_tokens, pool, mixed in product(cache_sizes, gpu_pools(builder, gpus), (False, True)):
        tried = (_layout(builder, pool, ranks, cache_tokens, mixed=mixed) for ranks in rank_counts)
        layouts = (layout for layout in tried if len(layout) >= replica_count)
        if cache_tokens == builder.useful_cache_tokens:
            best = next(layouts, None)  # It has the fewest ranks.
        else:
            best = max(layouts, key=lambda layout: layout[0].cache_tokens, default=None)
        if best:
            return best[: given_or(asked_replicas, len(best))]

    most_ranks = max(ranks for ranks in rank_counts if ranks * replica_count <= len(gpus))
    raise StartError(_explain_shortfall(builder, gpus, most_ranks, replica_count))


def possible_ranks(builder: PlanBuilder, gpu_count: int) -> Sequence[int]:
    """The sizes that a replica may have, smallest first."""
    asked = builder.config.shards.tensor_parallel
    spec = builder.catalog.spec
    if asked != "auto":
        return [asked]
    if spec.via_transformers:
        return [1]
    return range(1, min(gpu_count, spec.max_ranks) + 1)


def gpu_pools(builder: PlanBuilder, gpus: Sequence[Gpu]) -> list[Sequence[Gpu]]:
    """The sets of GPUs to try in turn. Cards that the user named are all used, whatever else runs on them."""
    if builder.config.shards.gpus != "auto":
        return [gpus]
    idle = [gpu for gpu in gpus if not gpu.busy]
    return [idle, gpus]


def _layout(builder: PlanBuilder, gpus: Sequence[Gpu], ranks: int, cache_tokens: int, *, mixed: bool) -> _Layout:
    """As many replicas as these GPUs hold with a cache of at least this size."""
    layout = []
    for group in _groups(gpus, ranks, mixed=mixed):
        replica = replica_on(builder, group)
        if builder.memory.fits(ranks, builder.conditions(replica), cache_tokens, replica.memory_budget):
            layout.append(Candidate(group, replica, builder.footprint(replica).cache_tokens(replica.memory_budget)))
    return layout


def _groups(gpus: Sequence[Gpu], ranks: int, *, mixed: bool) -> Iterator[list[Gpu]]:
    """Groups the best cards first, each with its closest peers. With `mixed`, unlike cards may be peers."""
    left = list(gpus)
    if ranks > 1:
        left = [gpu for gpu in left if not is_mig(gpu)]
    left.sort(key=lambda gpu: (_free_gib(gpu), gpu.capability), reverse=True)
    while left:
        first = left.pop(0)
        peers = [gpu for gpu in left if mixed or are_alike(gpu, first)]
        peers.sort(key=lambda gpu: (-_free_gib(gpu), distance(first, gpu)))
        group = [first, *peers[: ranks - 1]]
        if len(group) == ranks:
            left = [gpu for gpu in left if gpu not in group]
            yield group


def _free_gib(gpu: Gpu) -> int:
    """Whole gibibytes, so that a few bytes more do not outweigh a closer link."""
    return gpu.free >> 30


def distance(one: Gpu, other: Gpu) -> int:
    return one.distances.get(other.uuid, _UNKNOWN_DISTANCE)


def are_alike(one: Gpu, other: Gpu) -> bool:
    return one.name == other.name and one.capability == other.capability


def replica_on(builder: PlanBuilder, gpus: list[Gpu]) -> ReplicaPlan:
    weakest = min(gpus, key=lambda gpu: gpu.capability)
    dtype = _choose_dtype(builder, weakest)
    return ReplicaPlan(
        devices=[gpu.uuid for gpu in gpus],
        dtype=dtype,
        # Before Volta, 16-bit arithmetic is up to 64 times slower, so the type only saves memory.
        compute_dtype="float32" if weakest.capability < _VOLTA else dtype,
        # Widening the weights would add nothing but size.
        weight_dtype=builder.memory.stored_dtype if dtype == "float32" else dtype,
        memory_budget=min(_memory_budget(builder, gpu) for gpu in gpus),
    )


def _choose_dtype(builder: PlanBuilder, weakest: Gpu) -> str:
    asked = builder.config.model.dtype
    has_bfloat16 = weakest.capability >= _AMPERE
    if asked == "bfloat16" and not has_bfloat16:
        raise StartError(
            f"model.dtype is bfloat16, which needs compute capability 8.0; {weakest} has {weakest.compute_capability}"
        )
    if asked != "auto":
        return asked
    float16_safe = builder.catalog.spec.float16_safe
    if not has_bfloat16:
        return "float16" if float16_safe else "float32"
    # Of float32 weights, float16 keeps three more bits, and an encoder's norms hold its activations in range.
    suits_float16 = ("float16", "float32") if builder.catalog.spec.is_encoder else ("float16",)
    if float16_safe and builder.memory.stored_dtype in suits_float16:
        return "float16"
    return "bfloat16"


def _memory_budget(builder: PlanBuilder, gpu: Gpu) -> int:
    return usable_bytes(gpu, builder.config.shards.gpu_memory_fraction)


def usable_bytes(gpu: Gpu, fraction: float) -> int:
    """The reserve is a share of the whole card, also where another job has some of it."""
    reserve = int(gpu.memory_total * (1 - fraction))
    return max(0, gpu.free - reserve)


def _explain_shortfall(builder: PlanBuilder, gpus: Sequence[Gpu], ranks: int, replica_count: int) -> str:
    """Does the sum for the last of the replicas, which has the worst cards."""
    groups = list(_groups(gpus, ranks, mixed=True))
    if len(groups) < replica_count and ranks > 1:
        if builder.config.shards.tensor_parallel == "auto":
            return _explain_shortfall(builder, gpus, ranks - 1, replica_count)
        return "MIG instances cannot be joined into a tensor-parallel group; use whole GPUs"
    last = groups[replica_count - 1]
    tightest = min(last, key=lambda gpu: gpu.free)
    return Shortfall(builder, replica_on(builder, last), tightest).explain()
