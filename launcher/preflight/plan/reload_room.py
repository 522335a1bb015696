"""For a reload: the machine as it will be without the running shards, and where new ones fit beside them."""

from launcher.host.hardware import Hardware
from launcher.preflight.plan.cpu import PROCESS_BYTES
from shard_proto.v1.control_pb2 import Plan, PreflightResult

_GPU_WORKSPACE = 2 << 30


def without_running(now: Hardware, running: PreflightResult) -> Hardware:
    before = Hardware.model_validate_json(running.hardware_json)
    ours = {uuid for group in running.plan.replicas for uuid in (*group.devices, *group.standby)}
    earlier = {gpu.uuid: gpu for gpu in before.gpus if gpu.uuid in ours}
    return now.model_copy(
        update={
            "gpus": [gpu if gpu.error else earlier.get(gpu.uuid, gpu) for gpu in now.gpus],
            "host_memory_available": max(now.host_memory_available, before.host_memory_available),
        }
    )


def crowded(now: Hardware, running: Plan, plan: Plan) -> list[str]:
    if plan.bundle:  # a cluster is seldom twice the size that it needs
        return [group.devices[0] for group in plan.replicas]
    if plan.device == "cpu":
        limit = now.cgroup_memory_limit
        room = min(now.host_memory_available, limit - _host_bytes(running) if limit else now.host_memory_available)
        return ["cpu"] * (_host_bytes(plan) > room)
    gpus = {gpu.uuid: gpu for gpu in now.gpus}
    return [
        uuid
        for group in plan.replicas
        for uuid in group.devices
        # A cache that is not fixed takes what is free, and would stay small after the old shard has gone.
        if not group.cache_is_fixed
        or gpus[uuid].compute_mode != "default"
        or gpus[uuid].free < group.weight_bytes + group.cache_bytes + _GPU_WORKSPACE
    ]


def _host_bytes(plan: Plan) -> int:
    on_host = plan.device == "cpu"
    return sum(
        len(group.devices) * (2 * PROCESS_BYTES + on_host * (group.weight_bytes + group.cache_bytes))
        for group in plan.replicas
    )
