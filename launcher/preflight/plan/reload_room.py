"""For a reload: the machine as it will be without the running shards, and where new ones fit beside them."""

from collections.abc import Sequence

from launcher.host.hardware import Gpu, Hardware
from launcher.preflight.plan.cpu import PROCESS_BYTES
from shard_proto.v1.control_pb2 import Plan, PreflightResult, ReplicaPlan

_GPU_WORKSPACE = 2 << 30


def without_running(now: Hardware, running: PreflightResult) -> Hardware:
    """Our own GPUs, and the host's memory, count as free as they were before the running shards took them."""
    before = Hardware.model_validate_json(running.hardware_json)
    replicas = [replica for model in running.models for replica in model.plan.replicas]
    ours = {uuid for replica in replicas for uuid in (*replica.devices, *replica.standby)}
    ours_before = {gpu.uuid: gpu for gpu in before.gpus if gpu.uuid in ours}
    gpus = [gpu if gpu.error else ours_before.get(gpu.uuid, gpu) for gpu in now.gpus]
    available = max(now.host_memory_available, before.host_memory_available)
    return now.model_copy(update={"gpus": gpus, "host_memory_available": available})


def crowded(now: Hardware, running: Sequence[Plan], plan: Plan) -> list[str]:
    """The devices of a lone model's new plan on which an old shard must end before a new one starts."""
    if plan.device == "cpu":
        return [] if _host_bytes(plan) <= _host_room(now, running) else ["cpu"]
    gpus = {gpu.uuid: gpu for gpu in now.gpus}
    return [uuid for replica in plan.replicas for uuid in replica.devices if not _has_room(gpus[uuid], replica)]


def claim_of(replica: ReplicaPlan) -> int:
    """What each shard of a running replica takes. The plan of a lone model does not say, so that is an estimate."""
    if replica.claim_bytes:
        return replica.claim_bytes
    tensors = replica.weight_bytes + replica.cache_bytes
    if not replica.memory_budget:
        return tensors + PROCESS_BYTES
    return min(replica.memory_budget, tensors + _GPU_WORKSPACE) if replica.cache_is_fixed else replica.memory_budget


def _has_room(gpu: Gpu, replica: ReplicaPlan) -> bool:
    # A cache that is not fixed takes what is free, and would stay small after the old shard has gone.
    if not replica.cache_is_fixed or gpu.compute_mode != "default":
        return False
    return gpu.free >= replica.weight_bytes + replica.cache_bytes + _GPU_WORKSPACE


def _host_room(now: Hardware, running: Sequence[Plan]) -> int:
    if not now.cgroup_memory_limit:
        return now.host_memory_available
    return min(now.host_memory_available, now.cgroup_memory_limit - sum(map(_host_bytes, running)))


def _host_bytes(plan: Plan) -> int:
    total = 0
    for replica in plan.replicas:
        per_shard = 2 * PROCESS_BYTES  # It allows for a spare beside each shard.
        if plan.device == "cpu":
            per_shard += replica.weight_bytes + replica.cache_bytes
        total += len(replica.devices) * per_shard
    return total
