"""Runs batches through the model. Every rank does this alike."""

from dataclasses import replace
from typing import Protocol

import numpy
import torch
from torch import Tensor

from shard.architecture.cache import CacheSize
from shard.architecture.cache_layout import SPARE_STATES, CacheLayout
from shard.batch import Batch, pages_for
from shard.load_model import LoadedModel
from shard.models.step import Step
from shard.parallel.group import RankGroup
from shard.runner.adapter_store import AdapterStore
from shard.runner.progress import ProgressReporter
from shard_kernels.page_table import Integers, PageTable, Spans, count_within
from shard_kernels.transfer import upload, upload_array
from shard_proto.progress import Progress
from shard_proto.v1.control_pb2 import Plan, StepMemory


class Graphs(Protocol):
    """`DecodeGraphs` explains these."""

    missing_sizes: list[int]

    def covers(self, batch: Batch) -> bool: ...
    def replay(self, tokens: Tensor, batch: Batch) -> Tensor | None: ...
    def capture_next(self) -> None: ...


class Runner:
    def __init__(
        self, loaded: LoadedModel, plan: Plan, group: RankGroup, reporter: ProgressReporter, progress: Progress
    ) -> None:
        self.model = loaded.model
        self.backend = loaded.backend
        self.tower = loaded.tower
        self.group = group
        self.reporter = reporter
        self.adapters = AdapterStore(
            loaded.model.adaptable, loaded.backend, group, progress, plan.model.requests.adapters
        )
        self.graphs: Graphs | None = None
        self.step_memory: StepMemory | None = None  # as the warm-up of a GPU measured it
        # What sequences may use. After that, the model's cache has a scratch page of each kind, and the spare states.
        self.size = CacheSize(0, 0, 0)
        # That sequences may use. The page table has one more, for the rows that only pad a batch.
        self.seats = min(plan.max_batch_size, plan.max_step_tokens)
        self.max_context = plan.max_context
        settings = self.backend.settings
        width = pages_for(plan.max_context, settings.page_size)
        self.page_table = PageTable(self.seats + 1, width, settings.page_size, settings.device)
        self.window_table: PageTable | None = None  # unless the layers with a window use the same pages as the others
        caches = tuple(self.model.caches)
        item_size = settings.dtype.itemsize
        self.layout = CacheLayout(
            caches, item_size, self.seats, plan.max_step_tokens, plan.max_context, settings.page_size
        )
        self._device = settings.device
        self._progress = progress

    @property
    def scratch_state(self) -> int:
        return self.size.states

    @property
    def trial_state(self) -> int:
        return self.size.states + 1

    def size_for(self, tokens: int) -> CacheSize:
        """The same on all ranks, since rank 0 books for them all. Uneven shares would divide a cache differently."""
        size = self.layout.size_for(tokens)
        return CacheSize(*map(self.group.minimum, size)) if self.layout.window or size.states else size

    def allocate(self, size: CacheSize) -> None:
        self.model.allocate(CacheSize(size.pages + 1, size.window_pages + 1, size.states + SPARE_STATES))
        self.size = size
        self.page_table.fill(self.seats, size.pages)
        self.window_table = None
        if size.window_pages < size.pages:
            self.window_table = PageTable(self.seats + 1, self.page_table.width, self.layout.page_size, self._device)
            self.window_table.fill(self.seats, size.window_pages)

    def run(self, batch: Batch, last_sampled: Tensor | None = None) -> Tensor | None:
        """Queues a batch on the device, without waiting for it. On rank 0, `last_sampled` fills its placeholders.

        On rank 0, returns the logits of its `logit_rows`, if it has any. The next run may overwrite them.
        """
        self._progress.step += 1
        self.page_table.write(batch.new_pages)
        if self.window_table:
            self.window_table.write(batch.new_window_pages)
        for seat in batch.released_seats:
            self.model.release(seat)
        for index in range(0, len(batch.state_copies), 2):
            self.model.copy_state(batch.state_copies[index], batch.state_copies[index + 1])
        if batch.new_adapter is not None:
            self.adapters.load(batch.changed_slot, batch.new_adapter)
        elif batch.changed_slot:
            self.adapters.release(batch.changed_slot)
        if not batch.tokens:
            return None
        tokens = self._upload_tokens(batch, last_sampled)
        if self.graphs and self.graphs.covers(batch):
            return self.graphs.replay(tokens, batch)
        return self.run_eagerly(tokens, batch)

    def run_eagerly(self, tokens: Tensor, batch: Batch) -> Tensor | None:
        """Puts the rest of the batch on the device, runs its images through the vision tower, and runs the model."""
        layer_done = self.reporter.layer_done
        spans = self.spans_of(batch)
        positions = upload_array(spans.positions, self._device)
        logit_rows = None if batch.needs_all_logits else upload(batch.logit_rows, torch.int64, self._device)
        images = self.tower.embed(batch.images, layer_done) if self.tower and batch.images else None
        metadata = self.backend.begin(spans)
        window_metadata = self.backend.begin(spans.in_table(self.window_table)) if self.window_table else None
        step = Step(
            tokens, positions, metadata, logit_rows, images, layer_done, window_metadata=window_metadata, spans=spans
        )
        return self.model.forward(self._with_adapters(step, batch) if batch.adapter_slots else step)

    def spans_of(self, batch: Batch) -> Spans:
        return Spans(
            self.page_table,
            batch.seats,
            batch.starts,
            batch.lengths,
            state_slots=batch.state_slots or None,
            rotary_positions=batch.rotary_positions or None,
            last_keys=_last_keys(batch),
        )

    def _with_adapters(self, step: Step, batch: Batch) -> Step:
        slots = numpy.repeat(batch.adapter_slots, batch.lengths)
        adapted = self.backend.begin_adapted(slots)
        if step.logit_rows is None or not batch.logit_rows:
            return replace(step, adapted=adapted)
        of_logit_rows = self.backend.begin_adapted(slots[list(batch.logit_rows)])
        return replace(step, adapted=adapted, adapted_logit_rows=of_logit_rows)

    def _upload_tokens(self, batch: Batch, last_sampled: Tensor | None) -> Tensor:
        on_host = numpy.array(batch.tokens, numpy.int64)
        (pending,) = (on_host < 0).nonzero()
        tokens = upload_array(on_host, self._device)
        if not len(pending):
            return tokens
        if last_sampled is not None:
            rows, sampled_rows = upload_array(numpy.array([pending, ~on_host[pending]]), self._device)
            # A row that got no token computes token 0. Its request fails before anything comes of that.
            tokens.index_copy_(0, rows, last_sampled.index_select(0, sampled_rows).clamp_(min=0))
        self.group.broadcast(tokens, 0)
        return tokens


def _last_keys(batch: Batch) -> Integers | None:
    """The rows of a crop that see each other see up to the last of them, since no step ends inside such a crop."""
    images = [image for image in batch.images if image.crop.is_bidirectional]
    if not images:
        return None
    last_keys: Integers = numpy.repeat(batch.starts, batch.lengths) + count_within(numpy.array(batch.lengths))
    for row, _, length, _ in images:
        last_keys[row : row + length] = last_keys[row + length - 1]
    return last_keys
