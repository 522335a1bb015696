"""Lays a model out on GPUs: the fewest cards per replica that hold it, and as many replicas as that allows."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from launcher.errors import StartError
from launcher.host.hardware import Gpu
from launcher.preflight.plan.inputs import Planning
from launcher.preflight.plan.memory import stored_dtype
from launcher.wording import size
from shard_kernels.selection import Target
from shard_proto.v1.control_pb2 import ReplicaPlan

_FAR = 100
_SHM_FOR_NCCL = 1 << 30


class _Team(NamedTuple):
    gpus: list[Gpu]
    group: ReplicaPlan
    tokens: int


def plan_gpus(planning: Planning, gpus: Sequence[Gpu]) -> None:
    shards, plan = planning.config.shards, planning.plan
    teams = _best_layout(planning, gpus)
    used = {gpu.uuid for team in teams for gpu in team.gpus}
    idle = [gpu for gpu in gpus if gpu.uuid not in used]
    for members, group, tokens in teams:
        planning.choose_backends(group, Target("cuda", capability=min(gpu.capability for gpu in members)))
        planning.size_cache(group, planning.footprint(group), tokens)
        group.shared = any(gpu.busy for gpu in members)
        group.standby.extend(
            gpu.uuid
            for gpu in idle
            if gpu.capability == members[0].capability
            and not gpu.busy
            and _budget(planning, gpu) >= group.memory_budget * 0.99
        )
        plan.replicas.append(group)
        plan.warnings.extend(
            f"{gpu} is shared with another job, which can take its memory" for gpu in members if gpu.busy
        )
        if planning.config.model.dtype == "float16" and not planning.catalog.spec.float16_safe:
            plan.warnings.append(
                f"{planning.catalog.spec.family} models overflow in float16; prefer model.dtype = auto"
            )
    if shards.replicas == "auto":
        plan.notes.extend(
            f"{gpu} is not used: {'another job is on it' if gpu.busy else 'it is left over'}" for gpu in idle
        )
    shm = planning.hardware.shm_free
    if len(teams[0].gpus) > 1 and shm is not None and shm < _SHM_FOR_NCCL:
        plan.warnings.append(f"/dev/shm has only {size(shm)}, and NCCL may need 1 GB; give Docker --shm-size=1g")


def _best_layout(planning: Planning, gpus: Sequence[Gpu]) -> list[_Team]:
    shards = planning.config.shards
    most = 1 if planning.catalog.spec.via_transformers else min(len(gpus), planning.catalog.spec.heads)
    sizes = range(1, most + 1) if shards.tensor_parallel == "auto" else [shards.tensor_parallel]
    wanted = 1 if shards.replicas == "auto" else shards.replicas
    if sizes[0] * wanted > len(gpus):
        raise StartError(
            f"{wanted} replicas of {sizes[0]} ranks need {sizes[0] * wanted} GPUs, but {len(gpus)} are usable"
        )
    pools = [gpus] if shards.gpus != "auto" else [[gpu for gpu in gpus if not gpu.busy], gpus]
    # In order of what is given up last: a useful cache, cards to ourselves, like cards, few ranks.
    needs = (planning.useful_tokens, planning.least_tokens)
    for tokens, pool, mixed in product(needs, pools, (False, True)):
        layouts = ([team for team in _teams(planning, pool, ranks, mixed) if team.tokens >= tokens] for ranks in sizes)
        enough = [teams for teams in layouts if len(teams) >= wanted]
        if enough:
            teams = enough[0] if tokens == needs[0] else max(enough, key=lambda teams: teams[0].tokens)
            return teams if shards.replicas == "auto" else teams[:wanted]
    ranks = max(each for each in sizes if each * wanted <= len(gpus))
    raise StartError(_shortfall(planning, gpus, ranks, wanted))


def _teams(planning: Planning, gpus: Sequence[Gpu], ranks: int, mixed: bool) -> Iterator[_Team]:
    """Best cards first, each with its closest peers."""
    # NCCL cannot join MIG instances.
    left = [gpu for gpu in gpus if ranks == 1 or not gpu.uuid.startswith("MIG-")]
    left.sort(key=lambda gpu: (gpu.free >> 30, gpu.capability), reverse=True)
    while left:
        first = left.pop(0)
        peers = [gpu for gpu in left if mixed or (gpu.name, gpu.capability) == (first.name, first.capability)]
        peers.sort(key=lambda gpu: (-(gpu.free >> 30), first.distances.get(gpu.uuid, _FAR)))
        if len(members := [first, *peers[: ranks - 1]]) == ranks:
            left = [gpu for gpu in left if gpu not in members]
            group = _group(planning, members)
            yield _Team(members, group, planning.footprint(group).cache_tokens(group.memory_budget))


def _budget(planning: Planning, gpu: Gpu) -> int:
    """On a shared card too, the share that the fraction leaves stays free."""
    return max(0, gpu.free - int(gpu.memory_total * (1 - planning.config.shards.gpu_memory_fraction)))


def _group(planning: Planning, gpus: Sequence[Gpu]) -> ReplicaPlan:
    weakest = min(gpus, key=lambda gpu: gpu.capability)
    dtype, stored = planning.config.model.dtype, stored_dtype(planning.catalog)
    float16_safe, has_bfloat16 = planning.catalog.spec.float16_safe, weakest.capability >= (8, 0)
    if dtype == "bfloat16" and not has_bfloat16:
        raise StartError(
            f"model.dtype is bfloat16, which needs compute capability 8.0; {weakest} has {weakest.compute_capability}"
        )
    if dtype == "auto" and has_bfloat16:
        dtype = "float16" if stored == "float16" and float16_safe else "bfloat16"
    elif dtype == "auto":
        dtype = "float16" if float16_safe else "float32"
    return ReplicaPlan(
        devices=[gpu.uuid for gpu in gpus],
        dtype=dtype,
        # Before Volta, 16-bit arithmetic is up to 64 times slower, so the type only saves memory.
        compute_dtype="float32" if weakest.capability < (7, 0) else dtype,
        weight_dtype=stored if dtype == "float32" else dtype,  # widening them would add nothing but size
        memory_budget=min(_budget(planning, gpu) for gpu in gpus),
    )


def _shortfall(planning: Planning, gpus: Sequence[Gpu], ranks: int, replicas: int) -> str:
    teams = list(_teams(planning, gpus, ranks, mixed=True))
    if len(teams) < replicas and ranks > 1:
        if planning.config.shards.tensor_parallel == "auto":
            return _shortfall(planning, gpus, ranks - 1, replicas)
        return "MIG instances cannot be joined into a tensor-parallel group; use whole GPUs"
    members, group, _ = teams[replicas - 1]
    needs, tightest, tokens = planning.footprint(group), min(members, key=lambda gpu: gpu.free), planning.least_tokens
    cache = tokens * needs.per_token
    return (
        f"the model does not fit on {ranks} GPU{'s' * (ranks > 1)}: each needs {size(needs.weights)} of weights + "
        f"{size(needs.workspace)} of workspace + {size(cache)} to cache {tokens} tokens = "
        f"{size(needs.weights + needs.workspace + cache)}, but {tightest} offers {size(group.memory_budget)} "
        f"({size(tightest.free)} free, less the reserve that shards.gpu_memory_fraction leaves). "
        "Use more or larger GPUs, or lower model.max_context"
    )
