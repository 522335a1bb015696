"""What the monitor has said about each GPU, and what that means for the shards on it."""

import time
from collections.abc import Sequence

import structlog

from shard_proto.child import EXIT_TEMPORARY
from shard_proto.v1.control_pb2 import Failure, GpuSample, ReplicaPlan, Report
from shard_proto.v1.inference_pb2 import Remedy

_HARDWARE = {
    48: "an uncorrectable ECC error",
    62: "its microcontroller halted",
    64: "a failed remapping of bad memory",
    74: "an NVLink fault",
    79: "it fell off the bus",
    95: "an uncontained memory error",
    119: "its firmware timed out",
    120: "its firmware failed",
    140: "an unrecovered ECC error",
}
# Not 45, the clean-up after a killed process: our own kills cause it. Any other Xid is only logged.
_APPLICATION = {
    13: "a kernel fault",
    31: "a page fault",
    43: "a stopped channel",
    68: "an engine fault",
    94: "a contained memory error",
}
_FRESH = 2.0
_RELEVANT = 60.0


class GpuHealth:
    def __init__(self) -> None:
        self.samples: dict[str, GpuSample] = {}
        self._retired: dict[str, str] = {}
        self._faults: dict[str, tuple[float, str]] = {}  # not yet acted on
        self._latest: dict[str, tuple[float, str]] = {}
        self._promoted: set[str] = set()

    @property
    def remedies(self) -> list[Remedy]:
        return [Remedy(setting="retired_gpu", value=uuid, reason=reason) for uuid, reason in self._retired.items()]

    def hear(self, report: Report) -> None:
        if report.HasField("gpu"):
            report.gpu.xids.update(self.samples.get(report.gpu.uuid, GpuSample()).xids)
            self.samples[report.gpu.uuid] = report.gpu
            return
        uuid, number = report.xid.uuid, report.xid.number
        self.samples.setdefault(uuid, GpuSample(uuid=uuid)).xids[number] += 1
        meaning = _HARDWARE.get(number) or _APPLICATION.get(number)
        self._latest[uuid] = _, text = time.monotonic(), f"Xid {number}" + (f" ({meaning})" if meaning else "")
        structlog.get_logger().warning(f"the driver reports {text}", gpu=uuid)
        if number in _HARDWARE:
            self._retired.setdefault(uuid, text)
        elif number in _APPLICATION:
            self._faults[uuid] = self._latest[uuid]

    def any_retired(self, devices: Sequence[str]) -> bool:
        return any(device in self._retired for device in devices)

    def verdict(self, group: ReplicaPlan, rank: int, *, serving: bool) -> Failure | None:
        """Why the shard of this rank must go, if it must."""
        uuid = group.devices[rank]
        if uuid in self._retired:
            spare = bool(self._standby(group))
            sequel = "another takes over" if spare else "no other is free"
            summary = f"{uuid} is retired after {self._retired[uuid]}, and {sequel}"
            return Failure(cause="gpu_fault", summary=summary, exit_code=0 if spare else EXIT_TEMPORARY)
        when, text = self._faults.pop(uuid, (None, ""))
        # An Xid names no process. On a shared card, a fault of our own shows as a CUDA error anyway.
        if when is not None and time.monotonic() - when < _FRESH and serving and not group.shared:
            return Failure(cause="gpu_fault", summary=f"{text} on {uuid}")
        return None

    def replace_retired(self, group: ReplicaPlan) -> None:
        for rank, uuid in enumerate(group.devices):
            if uuid in self._retired and (standby := self._standby(group)):
                group.devices[rank] = standby[0]
                self._promoted.add(standby[0])

    def evidence(self, devices: Sequence[str]) -> list[str]:
        facts = []
        for uuid in devices:
            if uuid in self.samples and self.samples[uuid].occupancy:
                facts.append(f"{uuid}: {self.samples[uuid].occupancy}")
            if uuid in self._latest and (age := time.monotonic() - self._latest[uuid][0]) < _RELEVANT:
                facts.append(f"{uuid}: {self._latest[uuid][1]}, {age:.0f} s ago")
        return facts

    def _standby(self, group: ReplicaPlan) -> list[str]:
        return [uuid for uuid in group.standby if uuid not in self._retired and uuid not in self._promoted]
