"""Replays decode steps as CUDA graphs, since launching their kernels one by one takes longer than running them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor

from shard.batch import Batch
from shard.gpu_errors import gpu_cause, summary_of
from shard.models.step import Step
from shard.runner.runner import Runner
from shard_kernels.page_table import Spans
from shard_kernels.paged import PagedBackend, PagedMetadata
from shard_kernels.transfer import upload
from shard_proto.causes import Cause
from shard_proto.child import Fault

Recorder = Callable[[Callable[[], None]], Callable[[], None]]
"""Takes work, and returns a function that repeats it on the same memory. The device must be idle."""

_SMALL_SIZES = (1, 2, 4, 8)
_SIZE_INTERVAL = 16  # between the larger batch sizes that have a graph
_TRIAL_CONTEXT = 1000  # long enough for attention to be split
_TRIAL_TOKENS = 16  # different ones, which is as many as the smallest page has slots
_TOLERANCE = 0.15  # of the norm of a row's logits; rounding stays far below it, and a stale input goes far above


def cuda_recorder() -> Recorder:
    """The graphs of one recorder share a pool of memory, so only one of them may run at a time."""
    pool = torch.cuda.graph_pool_handle()
    stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    # torch.cuda.graph would give up the memory that serving has claimed, and after a failure stay on its own stream.
    def record(work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            # NCCL's watchdog thread queries events meanwhile, which the default mode takes for an error.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return graph.replay

    return record


@dataclass(frozen=True)
class _Graph:
    """A replay reads the memory that was recorded, so its inputs are overwritten and never replaced."""

    tokens: Tensor
    attention_metadata: PagedMetadata
    window_metadata: PagedMetadata | None
    replay: Callable[[], None]


class DecodeGraphs:
    """One graph for each of a few batch sizes. A batch is padded to the next, with rows that use scratch memory.

    The largest is captured first, so that it covers every batch, and the others fit in its memory.
    """

    def __init__(self, runner: Runner, backend: PagedBackend, record: Recorder) -> None:
        self._runner = runner
        self._backend = backend
        self._record = record
        sizes = {*_SMALL_SIZES, *range(_SIZE_INTERVAL, runner.seats, _SIZE_INTERVAL), runner.seats}
        self.missing_sizes = sorted(size for size in sizes if size <= runner.seats)
        self._graphs: dict[int, _Graph] = {}  # the largest first
        self._logits: Tensor | None = None  # all graphs write here, or each would keep its own; only rank 0 has it

    def covers(self, batch: Batch) -> bool:
        """Whether a graph can run this batch. None was captured with adapters."""
        is_decode = len(batch.tokens) == len(batch.seats) and not batch.images
        return bool(self._graphs) and is_decode and batch.needs_all_logits and not batch.adapter_slots

    def replay(self, tokens: Tensor, batch: Batch) -> Tensor | None:
        rows = len(batch.seats)
        size = next(size for size in reversed(self._graphs) if size >= rows)
        graph = self._graphs[size]
        graph.tokens[:rows] = tokens
        spans = self._padded_spans(batch, size)
        graph.attention_metadata.refill(spans)
        if graph.window_metadata and self._runner.window_table:
            graph.window_metadata.refill(spans.in_table(self._runner.window_table))
        graph.replay()
        self._runner.group.note_replay()
        return None if self._logits is None else self._logits[:rows]

    def capture_next(self) -> None:
        """Captures one graph and proves it. All ranks must do so together, and no earlier logits may be needed.

        A failure ends the process, since it may leave the allocator, the stream or a collective half way.
        """
        self._runner.reporter.wait()  # so that an error of a request's step is not taken for the graph's
        size = self.missing_sizes.pop()
        try:
            self._graphs[size] = self._capture(size)
            self._compare_with_an_eager_step(size)
        except (RuntimeError, Fault) as error:
            lost_a_peer = isinstance(error, Fault) and error.cause == Cause.COLLECTIVE_FAILED
            if lost_a_peer or gpu_cause(error) == Cause.GPU_OOM:
                raise
            raise Fault(Cause.GRAPH_FAILED, f"the CUDA graph for {size} rows: {summary_of(error)}") from error

    def _padded_spans(self, batch: Batch, size: int) -> Spans:
        runner = self._runner
        padding = size - len(batch.seats)
        seats = [*batch.seats, *[runner.seats] * padding]
        starts = [*batch.starts, *[0] * padding]
        slots = None
        if runner.layout.bytes_per_state:
            slots = [*(batch.state_slots or batch.seats), *[runner.scratch_state] * padding]
        rotary_positions = None
        if batch.rotary_positions:
            rotary_positions = numpy.pad(numpy.reshape(batch.rotary_positions, (3, -1)), [(0, 0), (0, padding)])
        return Spans(runner.page_table, seats, starts, [1] * size, state_slots=slots, rotary_positions=rotary_positions)

    def _capture(self, size: int) -> _Graph:
        runner = self._runner
        padding = self._padded_spans(Batch.of((), (), ()), size)
        attention_metadata = self._backend.begin_replayed(padding)
        window_table = runner.window_table
        window_metadata = self._backend.begin_replayed(padding.in_table(window_table)) if window_table else None
        tokens = torch.zeros(size, dtype=torch.int64, device=self._backend.settings.device)
        step = Step(tokens, attention_metadata.positions, attention_metadata, window_metadata=window_metadata)

        def work() -> None:
            logits = runner.model.forward(step)
            if logits is None:
                return
            if self._logits is None:
                self._logits = torch.empty_like(logits)
            self._logits[:size] = logits

        work()  # this compiles the kernels and uploads their tables, which a capture does not allow
        runner.reporter.wait()
        return _Graph(tokens, attention_metadata, window_metadata, self._record(work))

    def _compare_with_an_eager_step(self, size: int) -> None:
        runner = self._runner
        batch = self._trial_batch(size)
        tokens = upload(batch.tokens, torch.int64, self._backend.settings.device)
        self._reset_trial_state()
        expected = runner.run_eagerly(tokens, batch)
        self._reset_trial_state()
        if self._logits is not None:
            self._logits.fill_(torch.nan)
        replayed = self.replay(tokens, batch)
        runner.reporter.wait()
        if expected is None or replayed is None:
            return
        # A model that overflows on these tokens does so in both.
        difference = (replayed - expected).masked_fill_(~expected.isfinite(), 0).norm(dim=1)
        error = float((difference / expected.nan_to_num_(0, 0, 0).norm(dim=1).clamp_(min=1e-6)).max())
        if not error <= _TOLERANCE:  # written so that a NaN fails too
            raise RuntimeError(f"its logits are off by {error:.2g} of those of a step without a graph")

    def _reset_trial_state(self) -> None:
        """Makes it the state after one token, since each run of the trial advances it."""
        runner = self._runner
        if runner.layout.bytes_per_state:
            batch = Batch([1], [runner.seats], [0], [1], (), (), state_slots=[runner.trial_state])
            runner.run_eagerly(upload(batch.tokens, torch.int64, self._backend.settings.device), batch)

    def _trial_batch(self, size: int) -> Batch:
        """Other tokens and positions than were captured, on the scratch page. Rows that share a slot are alike."""
        runner = self._runner
        page_size = runner.page_table.page_size
        last_page = max(0, min(runner.max_context, _TRIAL_CONTEXT) // page_size - 1)
        slots = [row % min(_TRIAL_TOKENS, runner.max_context) for row in range(size)]
        starts = [last_page // (1 + slot) * page_size + slot for slot in slots]
        states = []
        if runner.layout.bytes_per_state:  # rows that share a state would race, unless they start afresh
            slots = [0] * (size - 1) + [1]
            starts = [0] * (size - 1) + [last_page * page_size + 1]
            states = [runner.scratch_state] * (size - 1) + [runner.trial_state]
        return Batch(
            tokens=[1 + slot for slot in slots],
            seats=[runner.seats] * size,
            starts=starts,
            lengths=[1] * size,
            new_pages=(),
            logit_rows=range(size),
            rotary_positions=[start // divisor for divisor in (1, 2, 3) for start in starts],
            state_slots=states,
        )
