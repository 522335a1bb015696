"""The devices of this machine, as /status lists them. The router adds the CPU's memory when it is asked."""

from functools import lru_cache

from launcher.host.hardware import Hardware
from launcher.supervisor.generations.config_version import ConfigVersion
from shard_proto.v1.control_pb2 import GpuSample
from shard_proto.v1.inference_pb2 import DeviceStatus, ReplicaStatus

_FIGURES = ("memory_used", "memory_total", "utilization", "temperature")


def device_statuses(version: ConfigVersion, replicas: list[ReplicaStatus], drained: set[str]) -> list[DeviceStatus]:
    result = version.preflight_result
    if not result or not result.hardware_json:
        return []
    names = _names(result.hardware_json)
    in_use = {shard.device for replica in replicas for shard in replica.shards}
    in_use.update(gpu for worker in version.workers for gpu in worker.gpus or ())
    health = version.gpu_health
    statuses = []
    for device in dict.fromkeys([*_planned(version), *health.samples, *health.retired, *sorted(drained)]):
        status = DeviceStatus(id=device, name=names.get(device, ""), state="in_use" if device in in_use else "free")
        if device in health.retired:
            status.state = "retired"
            status.detail = health.retired[device]
        elif device in drained:
            status.state = "drained"
        _add_figures(status, health.samples.get(device, GpuSample()))
        statuses.append(status)
    return statuses


def _planned(version: ConfigVersion) -> list[str]:
    devices: list[str] = []
    for plan in version.plans.values():
        if not plan.bundle:
            for replica in plan.replicas:
                devices += [*replica.devices, *replica.standby]
    return devices


@lru_cache(maxsize=1)
def _names(hardware_json: str) -> dict[str, str]:
    hardware = Hardware.model_validate_json(hardware_json)
    return {"cpu": hardware.cpu_model} | {gpu.uuid: gpu.name for gpu in hardware.gpus}


def _add_figures(status: DeviceStatus, sample: GpuSample) -> None:
    for field, value in sample.ListFields():
        if field.name in _FIGURES:
            setattr(status, field.name, value)
