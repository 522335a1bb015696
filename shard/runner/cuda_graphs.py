"""Replays decode steps as CUDA graphs, since launching their kernels one by one takes longer than running them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shard.batch import Batch, Span
from shard.models.model import Model
from shard.models.step import Step
from shard_kernels.interface import Backend, upload

Recorder = Callable[[Callable[[], None]], Callable[[], None]]
"""Takes work, and returns a function that repeats it on the same memory."""


def cuda_recorder() -> Recorder:
    pool = torch.cuda.graph_pool_handle()

    def record(work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread queries events meanwhile, which the default mode takes for an error.
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            work()
        return graph.replay

    return record


@dataclass(frozen=True)
class _Graph:
    tokens: Tensor
    step: Any
    replay: Callable[[], None]


class DecodeGraphs:
    """One graph per batch size on a ladder. Rows beyond the batch write to a scratch page."""

    def __init__(
        self, model: Model, backend: Backend, max_batch_size: int, max_context: int, scratch_page: int
    ) -> None:
        self._model, self._backend, self._max_context = model, backend, max_context
        self._padding = Span(0, 1, [scratch_page])
        ladder = {1, 2, 4, 8, *range(16, max_batch_size, 16), max_batch_size}
        self.sizes = sorted(size for size in ladder if size <= max_batch_size)
        self._graphs: dict[int, _Graph] = {}
        self._logits: Tensor | None = None  # shared, or each graph would keep its own

    def prepare(self, size: int) -> Callable[[Recorder], None]:
        """Runs a step of that size once, which compiles its kernels. Returns the function that records it.

        Go from the largest size down, so that the smaller graphs fit in the memory of the first.
        """
        step = self._backend.begin([self._padding] * size, self._max_context)
        tokens = torch.zeros(size, dtype=torch.int64, device=self._backend.settings.device)

        def work() -> None:
            if (logits := self._model.forward(Step(tokens, step.positions, step))) is not None:
                self._logits = torch.empty_like(logits) if self._logits is None else self._logits
                self._logits[:size] = logits

        def capture(record: Recorder) -> None:
            self._graphs[size] = _Graph(tokens, step, record(work))

        work()
        return capture

    def covers(self, batch: Batch) -> bool:
        return len(batch.tokens) == len(batch.spans) <= self.sizes[-1] and batch.wants_all_in_order

    def run(self, batch: Batch) -> Tensor | None:
        rows = len(batch.tokens)
        size = next(size for size in self.sizes if size >= rows)
        graph = self._graphs[size]
        graph.tokens[:rows] = upload(batch.tokens, torch.int64, graph.tokens.device)
        graph.step.refill([*batch.spans, *[self._padding] * (size - rows)])
        graph.replay()
        return None if self._logits is None else self._logits[:rows]
