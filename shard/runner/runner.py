"""Runs batches through the model. Every rank does this alike."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from shard.batch import Batch
from shard.models.model import Model
from shard.models.step import Step
from shard.runner.cuda_graphs import DecodeGraphs
from shard.runner.progress import Pacer
from shard_kernels.interface import Backend, upload
from shard_proto.progress import Progress

if TYPE_CHECKING:
    from shard.vision.tower import Tower


class Runner:
    def __init__(
        self, model: Model, backend: Backend, pacer: Pacer, progress: Progress, tower: "Tower | None" = None
    ) -> None:
        self.model, self.backend, self.pacer, self._progress = model, backend, pacer, progress
        self.tower = tower
        self.graphs: DecodeGraphs | None = None
        self.pages = 0

    def allocate(self, pages: int) -> None:
        """One more page follows these, as scratch space."""
        self.model.allocate(pages + 1)
        self.pages = pages

    def run(self, batch: Batch) -> Tensor | None:
        """The logits of the wanted rows, on rank 0. They are valid until the next run."""
        self._progress.step += 1
        if self.graphs and not batch.images and self.graphs.covers(batch):
            return self.graphs.run(batch)
        device = self.backend.settings.device
        positions = [at for span in batch.spans for at in range(span.start, span.start + span.length)]
        tokens, places = upload([batch.tokens, positions], torch.int64, device)
        wanted = None if batch.wants_all_in_order else upload(batch.logit_rows, torch.int64, device)
        images = self.tower.embed(batch.images, self.pacer.layer_done) if self.tower and batch.images else None
        logits = self.model.forward(
            Step(tokens, places, self.backend.begin(batch.spans), wanted, images, self.pacer.layer_done)
        )
        self.pacer.follow()
        return logits
