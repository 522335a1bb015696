"""Lays a model out on the CPU."""

from launcher.errors import StartError
from launcher.preflight.plan.inputs import Planning
from launcher.preflight.plan.memory import stored_dtype
from launcher.wording import size
from shard_kernels.selection import Target
from shard_proto.v1.control_pb2 import ReplicaPlan

PROCESS_BYTES = 160 << 20  # a shard with torch imported; about the launcher and the router together
_DEFAULT_CACHE = 4 << 30
_PREFIX_CACHE = 256 << 20
_LEAST_PREFIX_TOKENS = 4096


def plan_cpu(planning: Planning) -> None:
    config, hardware, plan = planning.config, planning.hardware, planning.plan
    replicas, ranks = (
        1 if count == "auto" else count for count in (config.shards.replicas, config.shards.tensor_parallel)
    )
    shards, stored = replicas * ranks, stored_dtype(planning.catalog)
    group = ReplicaPlan(devices=["cpu"] * ranks, dtype="float32", compute_dtype="float32", weight_dtype=stored)
    planning.choose_backends(group, Target("cpu", [isa for isa in plan.cpu_isas if isa in hardware.cpu_builds]))
    native, wanted = group.backends[0] == "cpu", config.model.dtype
    if not native and config.shards.backend == "auto":
        plan.warnings.append(f"serving on the slower PyTorch path: the cpu back end {group.rejected['cpu']}")

    available = hardware.usable_memory - PROCESS_BYTES * (shards + ranks * config.supervisor.spares + 1)
    if wanted in ("float16", "bfloat16") and native:
        plan.notes.append(f"model.dtype = {wanted} changes nothing: the cpu back end reads weights as stored")
    elif wanted in ("float16", "bfloat16"):
        group.dtype = group.compute_dtype = group.weight_dtype = wanted
    elif not native:  # PyTorch is faster on float32 copies, if there is room for them
        group.weight_dtype = "float32"
        if planning.footprint(group).weights * shards > available // 2:
            group.weight_dtype = stored

    needs = planning.footprint(group)
    weights = needs.weights * (
        ranks if native and plan.quantize == "none" else shards
    )  # mapped pages are shared among replicas
    # The workspace is the worst case, a full batch that samples; half of what is left covers it in practice.
    spare = (available - weights) // shards
    if spare < planning.least_tokens * needs.per_token:
        bound = "the cgroup limit" if hardware.usable_memory == hardware.cgroup_memory_limit else "what is available"
        raise StartError(
            f"not enough host memory: {size(weights)} of weights, {size(hardware.usable_memory - available)} for the "
            f"processes and {size(planning.least_tokens * needs.per_token * shards)} to cache {planning.least_tokens} "
            f"tokens, but {bound} is {size(hardware.usable_memory)}. "
            "Raise it, or lower model.max_context, shards.cache_tokens, shards.replicas or supervisor.spares"
        )
    generous = max(plan.max_context, min(_DEFAULT_CACHE // needs.per_token, plan.max_context * plan.max_batch_size))
    affordable = max(planning.least_tokens, min(generous, spare // 2 // needs.per_token))
    # Host memory is taken as pages are written, so keeping every finished request would fill the whole cache.
    planning.size_cache(group, needs, affordable, max(_LEAST_PREFIX_TOKENS, _PREFIX_CACHE // needs.per_token))
    plan.replicas.extend([group] * replicas)
