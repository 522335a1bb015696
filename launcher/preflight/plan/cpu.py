"""Lays a model out on the CPU."""

from dataclasses import dataclass

from launcher.errors import StartError
from launcher.preflight.plan.builder import PlanBuilder
from launcher.preflight.plan.memory import stored_dtype
from launcher.preflight.plan.settings import given_or
from launcher.wording import size
from shard.architecture.catalog import Catalog
from shard.architecture.tensors import matrices_of, whole_table
from shard.checkpoint.stored import ITEM_SIZES
from shard.formats.floats import FLOATS, FloatFormat
from shard_kernels.selection import Target
from shard_proto.v1.control_pb2 import ReplicaPlan

PROCESS_BYTES = 160 << 20  # A shard with torch imported takes this, and so do the launcher and the router together.
_DEFAULT_CACHE_BYTES = 4 << 30
_PREFIX_CACHE_BYTES = 256 << 20
_LEAST_PREFIX_TOKENS = 4096


@dataclass(frozen=True)
class _HostMemory:
    """The memory that all shards share."""

    shard_count: int
    for_processes: int
    for_tensors: int  # It is negative if even the processes do not fit.


def plan_cpu(builder: PlanBuilder) -> None:
    """Adds the replicas to the plan. On the CPU they are all alike."""
    replica_count = given_or(builder.config.shards.replicas, 1)
    ranks = given_or(builder.config.shards.tensor_parallel, 1)
    memory = _host_memory(builder, replica_count, ranks)
    replica = ReplicaPlan(
        devices=["cpu"] * ranks, dtype="float32", compute_dtype="float32", weight_dtype=stored_dtype(builder.catalog)
    )
    _choose_backends(builder, replica)
    _choose_dtypes(builder, replica, memory)
    _size_cache(builder, replica, memory)
    builder.plan.replicas.extend([replica] * replica_count)


def _host_memory(builder: PlanBuilder, replica_count: int, ranks: int) -> _HostMemory:
    shard_count = replica_count * ranks
    spare_count = builder.config.supervisor.spares * ranks
    for_processes = PROCESS_BYTES * (shard_count + spare_count + 1)
    return _HostMemory(shard_count, for_processes, for_tensors=builder.hardware.usable_memory - for_processes)


def _uses_cpu_kernels(replica: ReplicaPlan) -> bool:
    return replica.backends[0] == "cpu"


def _choose_backends(builder: PlanBuilder, replica: ReplicaPlan) -> None:
    built = [isa for isa in builder.plan.cpu_isas if isa in builder.hardware.cpu_builds]
    builder.choose_backends(replica, Target("cpu", built))
    if not _uses_cpu_kernels(replica) and builder.config.shards.backend == "auto":
        builder.plan.warnings.append(f"serving on the slower PyTorch path: the cpu back end {replica.rejected['cpu']}")


def _choose_dtypes(builder: PlanBuilder, replica: ReplicaPlan, memory: _HostMemory) -> None:
    """The replica comes with float32 arithmetic on weights as stored, which the cpu back end keeps."""
    asked = builder.config.model.dtype
    asked_for_16_bits = asked in ("float16", "bfloat16")
    if _uses_cpu_kernels(replica):
        # A model that transformers runs must pass a comparison with transformers, which rounding would blunt.
        replica.rounds_activations = asked != "float32" and not builder.catalog.spec.via_transformers
        if asked_for_16_bits:
            note = f"model.dtype = {asked} changes nothing: the cpu back end reads weights as stored"
            builder.plan.notes.append(note)
    elif asked_for_16_bits:
        replica.dtype = asked
        replica.compute_dtype = asked
        replica.weight_dtype = asked
    else:
        # PyTorch is faster on float32 copies, if there is room for them.
        stored = replica.weight_dtype
        replica.weight_dtype = "float32"
        if _weight_bytes_of_all_shards(builder, replica, memory) > memory.for_tensors // 2:
            replica.weight_dtype = stored


def _weight_bytes_of_all_shards(builder: PlanBuilder, replica: ReplicaPlan, memory: _HostMemory) -> int:
    per_shard = builder.footprint(replica).weights
    if not _uses_cpu_kernels(replica):
        return per_shard * memory.shard_count
    # The replicas share the pages of the mapped checkpoint, and those of the packed matrices.
    ranks = len(replica.devices)
    further_replicas = memory.shard_count // ranks - 1
    return per_shard * ranks + further_replicas * _rearranged_bytes(builder.catalog, replica)


def _rearranged_bytes(catalog: Catalog, replica: ReplicaPlan) -> int:
    """Of the float matrices that the kernels cannot read in place, so that each replica has a copy."""
    if catalog.spec.via_transformers:
        return 0
    total = 0
    for matrix in matrices_of(whole_table(catalog.spec)):
        weight_format = catalog.format_of(matrix)
        is_in_place = weight_format == FLOATS and not matrix.transposed and len(matrix.rows) == 1
        if isinstance(weight_format, FloatFormat) and not is_in_place:
            total += weight_format.loaded_bytes(matrix, ITEM_SIZES[replica.weight_dtype])
    return total


def _size_cache(builder: PlanBuilder, replica: ReplicaPlan, memory: _HostMemory) -> None:
    plan = builder.plan
    token_bytes = builder.footprint(replica).per_token
    weight_bytes = _weight_bytes_of_all_shards(builder, replica, memory)
    left_per_shard = (memory.for_tensors - weight_bytes) // memory.shard_count
    if left_per_shard < builder.least_cache_tokens * token_bytes:
        raise StartError(_explain_shortfall(builder, memory, weight_bytes, token_bytes))

    full_batch = plan.max_context * plan.max_batch_size
    wanted = max(plan.max_context, min(_DEFAULT_CACHE_BYTES // token_bytes, full_batch))
    # The footprint's workspace is the worst case, a full batch that samples.
    # In practice, half of what is left covers it.
    affordable = left_per_shard // 2 // token_bytes
    tokens = max(builder.least_cache_tokens, min(wanted, affordable))
    # Host memory is taken as pages are written, so keeping every finished request would fill the whole cache.
    prefix_tokens = max(_LEAST_PREFIX_TOKENS, _PREFIX_CACHE_BYTES // token_bytes)
    builder.size_cache(replica, tokens, prefix_tokens)


def _explain_shortfall(builder: PlanBuilder, memory: _HostMemory, weight_bytes: int, token_bytes: int) -> str:
    usable = builder.hardware.usable_memory
    bound = "the cgroup limit" if usable == builder.hardware.cgroup_memory_limit else "what is available"
    tokens = builder.least_cache_tokens
    cache_bytes = tokens * token_bytes * memory.shard_count
    return (
        f"not enough host memory: {size(weight_bytes)} of weights, {size(memory.for_processes)} for the processes "
        f"and {size(cache_bytes)} to cache {tokens} tokens, but {bound} is {size(usable)}. "
        "Raise it, or lower model.max_context, shards.cache_tokens, shards.replicas or supervisor.spares"
    )
