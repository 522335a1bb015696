"""A group over torch.distributed: NCCL on GPUs, gloo on the CPU."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn.functional import pad

from shard.gpu_errors import gpu_cause, summary_of
from shard.parallel.device_counter import DeviceCounter
from shard.parallel.group import RankGroup
from shard_proto.causes import Cause
from shard_proto.child import Fault
from shard_proto.progress import Progress

# The supervisor has the real deadline. Only it can tell a peer that loads slowly from one that hangs.
_TIMEOUT = timedelta(days=1)
_LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0"}
_LINK_TEST_ELEMENTS = 1 << 20  # enough to take the same route as a prefill's all-reduce
_LINK_TEST_PERIOD = 251  # a prime, so that a misplaced block shows, and small, so that the sums are exact


class DistributedGroup(RankGroup):
    def __init__(self, rank: int, size: int, device: torch.device, store_file: str, progress: Progress) -> None:
        self.size = size
        self._rank = rank
        self._device = device
        self._progress = progress
        self._reached = DeviceCounter(device) if device.type == "cuda" else None
        with self._collective(is_first=True):
            progress.collectives_entered += 1
            self._connect(store_file)
            self._test_link()
        # How many of the issued collectives are accounted for. The others are the all-reduces of the current step.
        self._confirmed = self._count_issued()

    def all_reduce(self, tensor: Tensor) -> Tensor:
        with self._collective():
            self._issue(distributed.all_reduce, tensor)
        return tensor

    def broadcast(self, tensor: Tensor, source: int) -> None:
        with self._collective():
            self._issue(distributed.broadcast, tensor, source)
        self._confirmed += 1

    def check_all_reduce_count(self, reductions: int) -> None:
        # Collectives pair up by order alone: after a skipped one the sums are wrong, and then the others hang.
        made = self._count_issued() - self._confirmed
        if made != reductions:
            step = self._progress.step
            raise Fault(Cause.DESYNCHRONIZED, f"it made {made} of {reductions} all-reduces in step {step}")
        self._confirmed += reductions

    def gather_columns(self, part: Tensor, widths: Sequence[int]) -> Tensor | None:
        padded = pad(part, (0, max(widths) - part.shape[1]))  # a gather takes only parts of one size
        parts = [torch.empty_like(padded) for _ in widths] if self._rank == 0 else None
        with self._collective():
            self._issue(distributed.gather, padded, parts, dst=0)
        self._confirmed = self._count_issued()
        if parts is None:
            return None
        return torch.cat([each[:, :width] for each, width in zip(parts, widths, strict=True)], dim=1)

    def minimum(self, value: int) -> int:
        tensor = torch.tensor(value, device=self._device)
        with self._collective():
            self._issue(distributed.all_reduce, tensor, distributed.ReduceOp.MIN)
            result = int(tensor)  # on a GPU, this is where the rank waits for the others
        self._confirmed = self._count_issued()
        return result

    def note_replay(self) -> None:
        self._progress.collectives_entered += 1
        self._progress.collectives_left += 1
        self._confirmed = self._count_issued()

    def collectives_reached(self) -> int:
        return self._reached.read() if self._reached else 0

    def _connect(self, store_file: str) -> None:
        for name, value in _LOOPBACK_ONLY.items():
            os.environ.setdefault(name, value)
        # The store is a file, because a TCP store listens on every interface, without authentication.
        store = distributed.FileStore(store_file, self.size)  # type: ignore[attr-defined]
        store.set_timeout(_TIMEOUT)
        library = "nccl" if self._device.type == "cuda" else "gloo"
        distributed.init_process_group(library, store=store, rank=self._rank, world_size=self.size, timeout=_TIMEOUT)

    def _test_link(self) -> None:
        """Sums known values, since broken peer-to-peer access can hang or corrupt rather than fail."""
        pattern = torch.arange(_LINK_TEST_ELEMENTS, device=self._device) % _LINK_TEST_PERIOD
        values = pattern * (self._rank + 1.0)
        distributed.all_reduce(values)
        expected = pattern * sum(range(1, self.size + 1))
        if not (values == expected).all():
            raise RuntimeError("an all-reduce of known values gave a wrong sum")

        # NCCL connects anew for each kind of collective, and a bad link should show now.
        own = pattern[:_LINK_TEST_PERIOD] + self._rank
        parts = [torch.empty_like(own) for _ in range(self.size)] if self._rank == 0 else None
        distributed.gather(own, parts, dst=0)
        total = torch.stack(parts).sum(dim=0) if parts else own
        distributed.broadcast(total, 0)
        if not (total == self.size * pattern[:_LINK_TEST_PERIOD] + sum(range(self.size))).all():
            raise RuntimeError("a gather and a broadcast of known values gave wrong ones")

    def _count_issued(self) -> int:
        """Prefers torch's own count, where it gives one, because that does not depend on this class being right."""
        torch_count = getattr(distributed.group.WORLD, "_get_sequence_number_for_group", None)
        return int(torch_count()) if torch_count else self._progress.collectives_left

    def _issue(self, operation: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        """A collective counts as entered only once it is issued, so a rank stuck before that shows as behind."""
        would_block = self._device.type == "cpu"  # NCCL only puts it in the device's queue
        if self._reached:
            self._reached.advance()
        work = operation(*arguments, **options, async_op=would_block)
        self._progress.collectives_entered += 1
        if work:
            work.wait()

    @contextmanager
    def _collective(self, *, is_first: bool = False) -> Iterator[None]:
        """Surrounds one collective: names its failure, or counts it as left."""
        try:
            yield
        except RuntimeError as error:
            # An earlier kernel's error can surface here. But in the first collective it means that the link is bad.
            cause = gpu_cause(error)
            if cause == Cause.GPU_OOM or (cause and not is_first):
                raise
            # This is usually the echo of a peer's death, which the supervisor then reports.
            raise Fault(Cause.COLLECTIVE_FAILED, summary_of(error)) from error
        self._progress.collectives_left += 1
        self._progress.advance()
