"""Runs batches through the model. Every rank does this alike."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from shard.batch import Batch
from shard.models.model import Model
from shard.models.step import Step
from shard.runner.cuda_graphs import DecodeGraphs
from shard.runner.progress import ProgressReporter
from shard_kernels.interface import Backend, upload
from shard_proto.progress import Progress

if TYPE_CHECKING:
    from shard.vision.tower import Tower


class Runner:
    def __init__(
        self,
        model: Model,
        backend: Backend,
        reporter: ProgressReporter,
        progress: Progress,
        tower: "Tower | None" = None,
    ) -> None:
        self.model = model
        self.backend = backend
        self.reporter = reporter
        self.tower = tower
        self.graphs: DecodeGraphs | None = None
        self.pages = 0  # that sequences may use; the model's cache has the scratch page after them
        self._progress = progress

    @property
    def scratch_page(self) -> int:
        """Where the rows that only pad a batch are cached."""
        return self.pages

    def allocate(self, pages: int) -> None:
        self.model.allocate(pages + 1)
        self.pages = pages

    def run(self, batch: Batch) -> Tensor | None:
        """Queues a batch on the device, without waiting for it.

        On rank 0, returns the logits of its `logit_rows`, if it has any. The next run may overwrite them.
        """
        self._progress.step += 1
        if self.graphs and self.graphs.covers(batch):
            return self.graphs.run(batch)
        return self.model.forward(self._prepare_step(batch))

    def _prepare_step(self, batch: Batch) -> Step:
        """Puts the batch on the device, and runs its images through the vision tower."""
        device = self.backend.settings.device
        layer_done = self.reporter.layer_done
        host_positions: list[int] = []
        for span in batch.spans:
            host_positions += range(span.start, span.start + span.length)
        tokens, positions = upload([batch.tokens, host_positions], torch.int64, device)
        logit_rows = None if batch.needs_all_logits else upload(batch.logit_rows, torch.int64, device)
        images = self.tower.embed(batch.images, layer_done) if self.tower and batch.images else None
        return Step(tokens, positions, self.backend.begin(batch.spans), logit_rows, images, layer_done)
