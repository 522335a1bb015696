"""Counts a GPU's finished work as progress. Launches prove nothing: they return at once, even if it hangs."""

import time
from collections import deque

import torch

from shard.parallel.group import RankGroup
from shard.runner.progress import ProgressReporter
from shard_proto.progress import Progress

_POLL_SECONDS = 0.0001
_LONG_WAIT_SECONDS = 0.1
# The driver's queue holds about 1,000 kernels, and a launch past that blocks. So many layers stay below it.
_FUSED_LAYERS_IN_THE_QUEUE = 40
_PLAIN_LAYERS_IN_THE_QUEUE = 8


class CudaProgressReporter(ProgressReporter):
    """It polls and never blocks in the driver, so that it can tell where a hung GPU stands."""

    def __init__(self, progress: Progress, group: RankGroup, *, has_fused_kernels: bool = True) -> None:
        super().__init__(progress)
        self._group = group
        self._most_ahead = _FUSED_LAYERS_IN_THE_QUEUE if has_fused_kernels else _PLAIN_LAYERS_IN_THE_QUEUE
        # An event for each layer and each mark that has not been seen to finish, the oldest first.
        self._pending: deque[torch.cuda.Event] = deque()
        self._finished = 0  # how many events
        self._moved_at = 0.0  # when the oldest of them began to be the oldest

    def layer_done(self) -> None:
        mark = self.mark()
        self.has_finished(mark)
        if self._group.size > 1:  # a lone rank has nobody to be told apart from
            self.wait_for(mark - self._most_ahead)

    def mark(self) -> int:
        if not self._pending:
            self._moved_at = time.monotonic()
        self._pending.append(torch.cuda.current_stream().record_event())
        return self._finished + len(self._pending)

    def has_finished(self, mark: int) -> bool:
        while self._pending and self._pending[0].query():  # type: ignore[no-untyped-call]
            self._pending.popleft()
            self._finished += 1
            self._moved_at = time.monotonic()
            self._progress.collectives_reached = 0
            self._progress.advance()
        if self._pending and time.monotonic() - self._moved_at > _LONG_WAIT_SECONDS:
            self._progress.collectives_reached = self._group.collectives_reached()
        return self._finished >= mark

    def wait_for(self, mark: int) -> None:
        while not self.has_finished(mark):
            time.sleep(_POLL_SECONDS)
