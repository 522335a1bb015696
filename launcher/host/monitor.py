"""The child that watches the GPUs while the server runs: their figures, their tenants and their Xid errors."""

import logging
import time
from typing import Any

import pynvml

from launcher import wording
from launcher.host import nvml
from shard_proto.child import SupervisorLink
from shard_proto.progress import IDLE_TICK, Phase
from shard_proto.v1.control_pb2 import GpuSample, Plan, Report, Xid

log = logging.getLogger(__name__)
_SAMPLE_SECONDS = 2.0
_XID_OFF_THE_BUS = 79


def main(supervisor: SupervisorLink) -> None:
    plan = supervisor.wait_for_order().plan
    supervisor.progress.enter(Phase.PROBING)
    pynvml.nvmlInit()
    handles = _handles(plan)
    events = _subscribe(handles)
    supervisor.progress.enter(Phase.SERVING)
    supervisor.report(Report(ready=True))
    next_sample_at = 0.0
    while True:
        supervisor.progress.advance()
        if time.monotonic() >= next_sample_at:
            next_sample_at = time.monotonic() + _SAMPLE_SECONDS
            _report_samples(supervisor, handles)
        for xid in _wait_for_xids(events, handles):
            supervisor.report(Report(xid=xid))


def _handles(plan: Plan) -> dict[str, Any]:
    """NVML's handle for each GPU that a replica uses or may move to, by UUID."""
    uuids = {uuid for replica in plan.replicas for uuid in (*replica.devices, *replica.standby)}
    handles = {}
    for uuid in sorted(uuids):
        handle = nvml.optional(pynvml.nvmlDeviceGetHandleByUUID, uuid)
        if handle:
            handles[uuid] = handle
    return handles


def _report_samples(supervisor: SupervisorLink, handles: dict[str, Any]) -> None:
    """A GPU that is lost is reported once, and taken out of `handles`."""
    for uuid, handle in list(handles.items()):
        try:
            supervisor.report(Report(gpu=_sample(uuid, handle)))
        except pynvml.NVMLError_GpuIsLost:  # The driver's own event for this may never come.
            supervisor.report(Report(xid=Xid(uuid=uuid, number=_XID_OFF_THE_BUS)))
            del handles[uuid]


def _subscribe(handles: dict[str, Any]) -> Any:
    events = nvml.optional(pynvml.nvmlEventSetCreate)
    for uuid, handle in handles.items():
        try:
            pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, events)
        except pynvml.NVMLError as error:
            log.warning("Xid errors cannot be watched on this GPU", extra={"gpu": uuid, "error": str(error)})
    return events


def _wait_for_xids(events: Any, handles: dict[str, Any]) -> list[Xid]:
    """Without an Xid it takes one tick, also where the driver cannot wait, so that the caller never spins."""
    try:
        event = pynvml.nvmlEventSetWait(events, int(IDLE_TICK * 1000))
    except pynvml.NVMLError as error:
        if not isinstance(error, pynvml.NVMLError_Timeout):
            time.sleep(IDLE_TICK)
        return []
    # The card is found by its handle, because in this state it may be unable to give its UUID.
    hit = [uuid for uuid, handle in handles.items() if bytes(handle) == bytes(event.device)]
    return [Xid(uuid=uuid, number=event.eventData) for uuid in hit]


def _sample(uuid: str, handle: Any) -> GpuSample:
    temperature = nvml.optional(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU)
    sample = GpuSample(uuid=uuid, temperature=temperature)
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        sample.memory_used = memory.used
        sample.memory_total = memory.total
    except pynvml.NVMLError_GpuIsLost:
        raise
    except pynvml.NVMLError:
        pass
    rates = nvml.optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    if rates:
        sample.utilization = rates.gpu / 100
    milliwatts = nvml.optional(pynvml.nvmlDeviceGetPowerUsage, handle)
    if milliwatts:
        sample.power = milliwatts / 1000
    sample.occupancy = _describe_occupancy(handle)
    return sample


def _describe_occupancy(handle: Any) -> str:
    tenants = nvml.tenants(handle)
    mps = "on" if any(tenant.mps for tenant in tenants) else "off"
    processes = []
    for tenant in tenants:
        memory = wording.size(tenant.memory) if tenant.memory else "size unknown"
        processes.append(f"{tenant.pid} ({memory})")
    return (
        f"compute mode {nvml.compute_mode(handle)}, MPS {mps}; "
        f"processes, ours included, as the driver numbers them: {', '.join(processes) or 'none visible'}"
    )
