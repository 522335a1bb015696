"""A number that a GPU raises as it works through its queue, and that the host can read while that queue is stuck."""

import torch


class DeviceCounter:
    def __init__(self, device: torch.device) -> None:
        self._count = torch.ones(1, dtype=torch.int64, device=device)
        # Both are made now, since making them can wait for the device.
        self._side_stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._copy = torch.zeros(1, dtype=torch.int64).pin_memory()

    def advance(self) -> None:
        """Joins the device's queue, or the graph that is being captured."""
        self._count += 1

    def read(self) -> int:
        """Asks for the count, and returns the answer to an earlier call, or 0. A copy runs beside a hung kernel."""
        count = int(self._copy)
        if self._side_stream.query():
            with torch.cuda.stream(self._side_stream):
                self._copy.copy_(self._count, non_blocking=True)
        return count
