"""Counts a GPU's finished work as progress. Launches prove nothing: they return at once, even if it hangs."""

import time
from collections import deque

import torch

from shard.runner.progress import Pacer
from shard_proto.progress import Progress

_POLL = 0.0005


class CudaPacer(Pacer):
    def __init__(self, progress: Progress) -> None:
        super().__init__(progress)
        self._pending: deque[torch.cuda.Event] = deque()

    def layer_done(self) -> None:
        self._pending.append(torch.cuda.current_stream().record_event())
        self._count_finished()

    def follow(self) -> None:
        while len(self._pending) > 1:  # the last layer is left to the step's one synchronisation
            time.sleep(_POLL)
            self._count_finished()
        self._pending.clear()

    def wait(self) -> None:
        torch.cuda.current_stream().synchronize()
        super().wait()

    def _count_finished(self) -> None:
        while self._pending and self._pending[0].query():  # type: ignore[no-untyped-call]
            self._pending.popleft()
            self._progress.advance()
