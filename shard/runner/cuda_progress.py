"""Counts a GPU's finished work as progress. Launches prove nothing: they return at once, even if it hangs."""

import time
from collections import deque

import torch

from shard.runner.progress import ProgressReporter
from shard_proto.progress import Progress

_POLL_SECONDS = 0.0005


class CudaProgressReporter(ProgressReporter):
    def __init__(self, progress: Progress) -> None:
        super().__init__(progress)
        # One event for each launched layer that has not been seen to finish, the oldest first.
        self._pending: deque[torch.cuda.Event] = deque()

    def layer_done(self) -> None:
        self._pending.append(torch.cuda.current_stream().record_event())
        self.layers_launched += 1
        self._count_finished()

    def wait_for_layers(self, layers_launched: int) -> None:
        later_layers = self.layers_launched - layers_launched
        # The last layer is left to the synchronisation that comes next, which notices its end sooner than a poll.
        while len(self._pending) > later_layers + 1:
            time.sleep(_POLL_SECONDS)
            self._count_finished()

    def wait(self) -> None:
        self.wait_for_layers(self.layers_launched)
        torch.cuda.current_stream().synchronize()
        super().wait()

    def _count_finished(self) -> None:
        while self._pending and self._pending[0].query():  # type: ignore[no-untyped-call]
            self._pending.popleft()
            self._progress.advance()
