"""A group over torch.distributed: NCCL on GPUs, gloo on the CPU."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn.functional import pad

from shard.parallel.group import RankGroup
from shard_proto.causes import Cause
from shard_proto.child import Fault
from shard_proto.progress import Progress

# The supervisor has the real deadline. Only it can tell a peer that loads slowly from one that hangs.
_TIMEOUT = timedelta(days=1)
_ON_THIS_MACHINE = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0"}
_PROBE_ELEMENTS = 1 << 20  # enough to take the same route as a prefill's all-reduce


class DistributedGroup(RankGroup):
    def __init__(self, rank: int, size: int, device: torch.device, rendezvous: str, progress: Progress) -> None:
        """Connects, and proves the link: broken peer-to-peer access can hang or corrupt rather than fail."""
        self.size, self._rank, self._device, self._progress = size, rank, device, progress
        for name, value in _ON_THIS_MACHINE.items():
            os.environ.setdefault(name, value)
        with self._collective():
            # A file, because a TCP store listens on every interface, without authentication.
            store = distributed.FileStore(f"{rendezvous}.store", size)  # type: ignore[attr-defined]
            store.set_timeout(_TIMEOUT)
            backend = "nccl" if device.type == "cuda" else "gloo"
            distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
            pattern = torch.arange(_PROBE_ELEMENTS, device=device) % 251
            distributed.all_reduce(probe := pattern * (rank + 1.0))
            if not bool((probe == pattern * (size * (size + 1) // 2)).all()):
                raise RuntimeError("an all-reduce of known values gave a wrong sum")
        self._confirmed = self._issued()

    def all_reduce(self, tensor: Tensor) -> Tensor:
        with self._collective(partial(distributed.all_reduce, tensor)):
            return tensor

    def broadcast(self, tensor: Tensor, source: int) -> None:
        with self._collective(partial(distributed.broadcast, tensor, source)):
            self._confirmed += 1

    def confirm(self, reductions: int) -> None:
        # Collectives pair up by order alone: after a skipped one the sums are wrong, and then the others hang.
        if (made := self._issued() - self._confirmed) != reductions:
            raise Fault(
                Cause.DESYNCHRONIZED, f"it made {made} of {reductions} all-reduces in step {self._progress.step}"
            )
        self._confirmed += reductions

    def gather_columns(self, part: Tensor, widths: Sequence[int]) -> Tensor | None:
        padded = pad(part, (0, max(widths) - part.shape[1]))
        parts = [torch.empty_like(padded) for _ in widths] if self._rank == 0 else None
        with self._collective(partial(distributed.gather, padded, parts, dst=0)):
            self._confirmed = self._issued()
        return torch.cat([each[:, :width] for each, width in zip(parts, widths, strict=True)], 1) if parts else None

    def least(self, value: int) -> int:
        result = torch.tensor(value, device=self._device)
        with self._collective(partial(distributed.all_reduce, result, distributed.ReduceOp.MIN)):
            self._confirmed = self._issued()
            return int(result)

    def _issued(self) -> int:
        """By torch's own count where it gives one, which does not depend on this class being right."""
        count = getattr(distributed.group.WORLD, "_get_sequence_number_for_group", None)
        return int(count()) if count else self._progress.collectives_left

    @contextmanager
    def _collective(self, issue: Callable[..., Any] | None = None) -> Iterator[None]:
        """Counts as entered only once it is issued, so that a rank stuck before that shows as the one behind."""
        try:
            work = issue(async_op=self._device.type == "cpu") if issue else None  # NCCL only enqueues anyway
            self._progress.collectives_entered += 1
            if work:
                work.wait()
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # usually the echo of a peer's death, which the supervisor then reports
            raise Fault(Cause.COLLECTIVE_FAILED, str(error).partition("\n")[0]) from error
        self._progress.collectives_left += 1
        self._progress.advance()
