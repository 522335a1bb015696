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

_SMALL_SIZES = (1, 2, 4, 8)
_SIZE_INTERVAL = 16  # between the larger batch sizes that have a graph


def cuda_recorder() -> Recorder:
    """The graphs of one recorder share a pool of memory, so only one of them may run at a time."""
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
    """A replay reads the memory that was recorded, so its inputs are overwritten and never replaced."""

    tokens: Tensor
    attention_metadata: Any
    replay: Callable[[], None]


class DecodeGraphs:
    """One graph for each of a few batch sizes. A batch is padded to the next, with rows that use a scratch page."""

    def __init__(
        self, model: Model, backend: Backend, max_batch_size: int, max_context: int, scratch_page: int
    ) -> None:
        self._model = model
        self._backend = backend
        self._max_context = max_context
        self._padding = Span(start=0, length=1, pages=[scratch_page])
        sizes = {*_SMALL_SIZES, *range(_SIZE_INTERVAL, max_batch_size, _SIZE_INTERVAL), max_batch_size}
        self.sizes = sorted(size for size in sizes if size <= max_batch_size)
        self._graphs: dict[int, _Graph] = {}
        self._logits: Tensor | None = None  # all graphs write here, or each would keep its own; only rank 0 has it

    def prepare(self, size: int) -> Callable[[Recorder], None]:
        """Runs a step of that size once, which compiles its kernels. Returns the function that captures its graph.

        Go from the largest size down, so that the smaller graphs fit in the memory of the first.
        """
        attention_metadata = self._backend.begin([self._padding] * size, self._max_context)
        tokens = torch.zeros(size, dtype=torch.int64, device=self._backend.settings.device)
        step = Step(tokens, attention_metadata.positions, attention_metadata)

        def work() -> None:
            logits = self._model.forward(step)
            if logits is None:
                return
            if self._logits is None:
                self._logits = torch.empty_like(logits)
            self._logits[:size] = logits

        def capture(record: Recorder) -> None:
            self._graphs[size] = _Graph(tokens, attention_metadata, record(work))

        work()
        return capture

    def covers(self, batch: Batch) -> bool:
        """Whether a graph can run this batch."""
        rows = len(batch.tokens)
        is_decode = rows == len(batch.spans) and not batch.images
        return is_decode and rows <= self.sizes[-1] and batch.needs_all_logits

    def run(self, batch: Batch) -> Tensor | None:
        rows = len(batch.tokens)
        size = next(size for size in self.sizes if size >= rows)
        graph = self._graphs[size]
        padding = [self._padding] * (size - rows)
        graph.tokens[:rows] = upload(batch.tokens, torch.int64, graph.tokens.device)
        graph.attention_metadata.refill([*batch.spans, *padding])
        graph.replay()
        return None if self._logits is None else self._logits[:rows]
