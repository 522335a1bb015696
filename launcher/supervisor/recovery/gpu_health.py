"""What a GPU monitor has said about each card: its figures, and its Xid errors with their meanings."""

from collections.abc import Sequence
from typing import NamedTuple

import structlog

from launcher.supervisor.processes.clock import Clock
from shard_proto.v1.control_pb2 import GpuSample, Report, Xid
from shard_proto.v1.inference_pb2 import Remedy

# These retire the card.
_HARDWARE_XIDS = {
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
# These restart the shard on the card. Any other Xid is only logged, such as 45, which our own kills cause.
_APPLICATION_XIDS = {
    13: "a kernel fault",
    31: "a page fault",
    43: "a stopped channel",
    68: "an engine fault",
    94: "a contained memory error",
}
_ACT_WITHIN = 2.0  # an older fault was that of a shard which is gone
_EVIDENCE_FOR = 60.0


class _SeenXid(NamedTuple):
    time: float
    text: str


class GpuHealth:
    """Every mapping here is by the card's UUID."""

    def __init__(self, clock: Clock, retired: dict[str, str]) -> None:
        self.samples: dict[str, GpuSample] = {}
        self.retired = retired  # the Xid that retired it, in words; all generations share this one
        self._clock = clock
        self._latest_xids: dict[str, _SeenXid] = {}
        self._pending_faults: dict[str, _SeenXid] = {}  # each is acted on at most once

    @property
    def remedies(self) -> list[Remedy]:
        return [Remedy(setting="retired_gpu", value=uuid, reason=reason) for uuid, reason in self.retired.items()]

    def handle_report(self, report: Report) -> None:
        if report.HasField("gpu"):
            self._record_sample(report.gpu)
        else:
            self._record_xid(report.xid)

    def forget_figures(self, uuid: str) -> None:
        """Of a card that is no longer watched. Its Xids stay counted."""
        if sample := self.samples.get(uuid):
            self.samples[uuid] = GpuSample(uuid=uuid, xids=sample.xids)

    def take_fault(self, uuid: str) -> str | None:
        """An application's fault that has just happened on this card, in words."""
        fault = self._pending_faults.pop(uuid, None)
        if fault and self._clock.now - fault.time < _ACT_WITHIN:
            return fault.text
        return None

    def evidence(self, uuids: Sequence[str]) -> list[str]:
        facts = []
        for uuid in uuids:
            sample = self.samples.get(uuid)
            if sample and sample.occupancy:
                facts.append(f"{uuid}: {sample.occupancy}")
            if xid := self._latest_xids.get(uuid):
                age = self._clock.now - xid.time
                if age < _EVIDENCE_FOR:
                    facts.append(f"{uuid}: {xid.text}, {age:.0f} s ago")
        return facts

    def _record_sample(self, sample: GpuSample) -> None:
        if earlier := self.samples.get(sample.uuid):
            sample.xids.update(earlier.xids)
        self.samples[sample.uuid] = sample

    def _record_xid(self, xid: Xid) -> None:
        sample = self.samples.setdefault(xid.uuid, GpuSample(uuid=xid.uuid))
        sample.xids[xid.number] += 1
        text = f"Xid {xid.number}"
        if meaning := _HARDWARE_XIDS.get(xid.number) or _APPLICATION_XIDS.get(xid.number):
            text += f" ({meaning})"
        structlog.get_logger().warning(f"the driver reports {text}", gpu=xid.uuid)
        seen = _SeenXid(self._clock.now, text)
        self._latest_xids[xid.uuid] = seen
        if xid.number in _HARDWARE_XIDS:
            self.retired.setdefault(xid.uuid, text)
        elif xid.number in _APPLICATION_XIDS:
            self._pending_faults[xid.uuid] = seen
