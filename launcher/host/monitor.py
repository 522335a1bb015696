"""The child that watches the GPUs while the server runs: their figures, their tenants and their Xid errors."""

import logging
import time
from typing import Any

import pynvml

from launcher import wording
from launcher.host import nvml
from shard_proto.child import SupervisorLink
from shard_proto.progress import IDLE_TICK, Phase
from shard_proto.v1.control_pb2 import GpuSample, Report, Xid

log = logging.getLogger(__name__)
_SAMPLE_EVERY = 2.0
_OFF_THE_BUS = 79


def main(supervisor: SupervisorLink) -> None:
    plan = supervisor.wait_for_order().plan
    supervisor.progress.enter(Phase.PROBING)
    pynvml.nvmlInit()
    uuids = sorted({uuid for group in plan.replicas for uuid in (*group.devices, *group.standby)})
    handles = {uuid: handle for uuid in uuids if (handle := nvml.optional(pynvml.nvmlDeviceGetHandleByUUID, uuid))}
    events = _subscribe(handles)
    supervisor.progress.enter(Phase.SERVING)
    supervisor.report(Report(ready=True))
    sampled_at = -_SAMPLE_EVERY
    while True:
        supervisor.progress.advance()
        if time.monotonic() - sampled_at >= _SAMPLE_EVERY:
            sampled_at = time.monotonic()
            for uuid, handle in list(handles.items()):
                try:
                    supervisor.report(Report(gpu=_sample(uuid, handle)))
                except pynvml.NVMLError_GpuIsLost:  # its own event may never come
                    supervisor.report(Report(xid=Xid(uuid=uuid, number=_OFF_THE_BUS)))
                    del handles[uuid]
        for xid in _wait(events, handles):
            supervisor.report(Report(xid=xid))


def _subscribe(handles: dict[str, Any]) -> Any:
    events = nvml.optional(pynvml.nvmlEventSetCreate)
    for uuid, handle in handles.items():
        try:
            pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, events)
        except pynvml.NVMLError as error:
            log.warning("Xid errors cannot be watched on this GPU", extra={"gpu": uuid, "error": str(error)})
    return events


def _wait(events: Any, handles: dict[str, Any]) -> list[Xid]:
    try:
        event = pynvml.nvmlEventSetWait(events, int(IDLE_TICK * 1000))
    except pynvml.NVMLError as error:
        if not isinstance(error, pynvml.NVMLError_Timeout):
            time.sleep(IDLE_TICK)
        return []
    # By handle, since a card in this state may no longer give its UUID.
    hit = [uuid for uuid, handle in handles.items() if bytes(handle) == bytes(event.device)]
    return [Xid(uuid=uuid, number=event.eventData) for uuid in hit]


def _sample(uuid: str, handle: Any) -> GpuSample:
    sample = GpuSample(uuid=uuid, temperature=nvml.optional(pynvml.nvmlDeviceGetTemperature, handle, 0))
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        sample.memory_used, sample.memory_total = memory.used, memory.total
    except pynvml.NVMLError_GpuIsLost:
        raise
    except pynvml.NVMLError:
        pass
    if rates := nvml.optional(pynvml.nvmlDeviceGetUtilizationRates, handle):
        sample.utilization = rates.gpu / 100
    if milliwatts := nvml.optional(pynvml.nvmlDeviceGetPowerUsage, handle):
        sample.power = milliwatts / 1000
    tenants = nvml.tenants(handle)
    processes = [f"{each.pid} ({wording.size(each.memory) if each.memory else 'size unknown'})" for each in tenants]
    sample.occupancy = (
        f"compute mode {nvml.compute_mode(handle)}, MPS {'on' if any(each.mps for each in tenants) else 'off'}; "
        f"processes, ours included, as the driver numbers them: {', '.join(processes) or 'none visible'}"
    )
    return sample
