"""Lays a model out on the CPU."""

from dataclasses import dataclass
from math import prod

from launcher.errors import StartError
from launcher.preflight.plan.builder import PlanBuilder
from launcher.preflight.plan.memory import Footprint
from launcher.preflight.plan.settings import given_or
from launcher.wording import size
from shard.architecture.catalog import Catalog
from shard.architecture.tensors import matrices_of, whole_table
from shard.checkpoint.stored import ITEM_SIZES
from shard.formats.floats import FLOATS, FloatFormat
from shard.formats.slices import MatrixSlice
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
    memory = _host_memory(builder)
    replica = cpu_replica(builder, memory.for_tensors)
    add_cpu_replicas(builder, replica, _affordable_cache_tokens(builder, replica, memory))


def cpu_replica(builder: PlanBuilder, room: int) -> ReplicaPlan:
    """With its back ends and its types, which depend on the `room` that the model has for its tensors."""
    ranks = given_or(builder.config.shards.tensor_parallel, 1)
    replica = ReplicaPlan(
        devices=["cpu"] * ranks, dtype="float32", compute_dtype="float32", weight_dtype=builder.memory.stored_dtype
    )
    _choose_backends(builder, replica)
    _choose_dtypes(builder, replica, room)
    return replica


def add_cpu_replicas(builder: PlanBuilder, replica: ReplicaPlan, cache_tokens: int) -> None:
    # Host memory is taken as pages are written, so keeping every finished request would fill the whole cache.
    bytes_per_token = builder.footprint(replica).bytes_per_token
    prefix_tokens = max(_LEAST_PREFIX_TOKENS, _PREFIX_CACHE_BYTES // max(1, bytes_per_token))
    builder.size_cache(replica, cache_tokens, prefix_tokens)
    builder.plan.replicas.extend([replica] * _replica_count(builder))


def cpu_shard_count(builder: PlanBuilder) -> int:
    return _replica_count(builder) * given_or(builder.config.shards.tensor_parallel, 1)


def wanted_cache_tokens(builder: PlanBuilder, needs: Footprint) -> int:
    """The size of the cache where memory is plentiful."""
    plan = builder.plan
    full_batch = plan.max_context * plan.max_batch_size
    return max(plan.max_context, min(needs.tokens_in(needs.cache_bytes(0) + _DEFAULT_CACHE_BYTES), full_batch))


def _replica_count(builder: PlanBuilder) -> int:
    return given_or(builder.config.shards.replicas, 1)


def _host_memory(builder: PlanBuilder) -> _HostMemory:
    shard_count = cpu_shard_count(builder)
    spare_count = builder.config.supervisor.spares * given_or(builder.config.shards.tensor_parallel, 1)
    for_processes = PROCESS_BYTES * (shard_count + spare_count + 1)
    return _HostMemory(shard_count, for_processes, for_tensors=builder.hardware.usable_memory - for_processes)


def _uses_cpu_kernels(replica: ReplicaPlan) -> bool:
    return replica.backends[0] == "cpu"


def _choose_backends(builder: PlanBuilder, replica: ReplicaPlan) -> None:
    built = [isa for isa in builder.plan.cpu_isas if isa in builder.hardware.cpu_builds]
    builder.choose_backends(replica, Target("cpu", built))
    if not _uses_cpu_kernels(replica) and builder.config.shards.backend == "auto":
        builder.plan.warnings.append(f"serving on the slower PyTorch path: the cpu back end {replica.rejected['cpu']}")


def _choose_dtypes(builder: PlanBuilder, replica: ReplicaPlan, room: int) -> None:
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
        if weight_bytes_of_all_shards(builder, replica) > room // 2:
            replica.weight_dtype = stored


def weight_bytes_of_all_shards(builder: PlanBuilder, replica: ReplicaPlan) -> int:
    """The adapters are counted too."""
    of_first = sum(rank.weights for rank in builder.footprint(replica).ranks) + builder.adapter_bytes
    further_replicas = _replica_count(builder) - 1
    if not further_replicas or not _uses_cpu_kernels(replica) or builder.catalog.spec.is_encoder:
        return of_first * (1 + further_replicas)
    # The replicas share the pages of the mapped checkpoint, and those of the packed matrices.
    copied = _rearranged_bytes(builder.catalog, replica) + builder.memory.tower_bytes(builder.conditions(replica))
    return of_first + further_replicas * (copied + builder.adapter_bytes)


def _rearranged_bytes(catalog: Catalog, replica: ReplicaPlan) -> int:
    """Of the float matrices that the kernels cannot read in place, so that each replica has a copy."""
    if catalog.spec.via_transformers:  # it copies experts to stack them, and all weights if they are decoded
        is_decoded = catalog.spec.quantization is not None
        copied = [each for name, each in catalog.tensors.items() if is_decoded or "expert" in name]
        return sum(prod(each.shape) for each in copied) * ITEM_SIZES[replica.weight_dtype]
    total = 0
    for matrix in matrices_of(whole_table(catalog.spec)):
        is_loaded_as_floats = matrix.as_floats or isinstance(catalog.format_of(matrix), FloatFormat)
        if is_loaded_as_floats and not _is_read_in_place(catalog, matrix):
            total += FLOATS.loaded_bytes(matrix, ITEM_SIZES[replica.weight_dtype])
    return total


def _is_read_in_place(catalog: Catalog, matrix: MatrixSlice) -> bool:
    if catalog.format_of(matrix) != FLOATS or matrix.transposed or len(matrix.rows) > 1:
        return False
    # An expert's matrix may be a view into a stack that is stored transposed.
    stored = catalog.tensors.get(f"{matrix.module}.weight")
    return stored is None or stored.strides[-1] == 1


def _affordable_cache_tokens(builder: PlanBuilder, replica: ReplicaPlan, memory: _HostMemory) -> int:
    needs = builder.footprint(replica)
    weight_bytes = weight_bytes_of_all_shards(builder, replica)
    left_per_shard = (memory.for_tensors - weight_bytes) // memory.shard_count
    if left_per_shard < needs.cache_bytes(builder.least_cache_tokens):
        raise StartError(_explain_shortfall(builder, replica, memory, weight_bytes))

    states = needs.cache_bytes(0)  # even the smallest cache has a few
    # The footprint's workspace is the worst case, a full batch that samples.
    # In practice, half of what is left covers it.
    affordable = needs.tokens_in(states + (left_per_shard - states) // 2)
    return max(builder.least_cache_tokens, min(wanted_cache_tokens(builder, needs), affordable))


def _explain_shortfall(builder: PlanBuilder, replica: ReplicaPlan, memory: _HostMemory, weight_bytes: int) -> str:
    usable = builder.hardware.usable_memory
    bound = "the cgroup limit" if usable == builder.hardware.cgroup_memory_limit else "what is available"
    needs = builder.footprint(replica)
    tokens = builder.least_cache_tokens
    cache_bytes = needs.cache_bytes(tokens) * memory.shard_count
    states = " and a few recurrent states" if needs.bytes_per_state else ""
    return (
        f"not enough host memory: {size(weight_bytes)} of weights, {size(memory.for_processes)} for the processes "
        f"and {size(cache_bytes)} to cache {tokens} tokens{states}, but {bound} is {size(usable)}. "
        "Raise it, or lower model.max_context, shards.cache_tokens, shards.replicas or supervisor.spares"
    )
