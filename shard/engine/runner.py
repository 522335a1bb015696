"""Runs batches through the model. Every rank does this alike."""

import torch
from torch import Tensor

from shard.engine.batch import Batch
from shard.models.decoder import Decoder
from shard_kernels.interface import Backend, upload
from shard_proto.progress import Progress


class Runner:
    def __init__(self, model: Decoder, backend: Backend, progress: Progress) -> None:
        self.model, self.backend, self._progress = model, backend, progress
        self.pages = 0

    def allocate(self, pages: int) -> None:
        self.model.allocate(pages)
        self.pages = pages

    def run(self, batch: Batch) -> Tensor | None:
        """The logits of the wanted rows, on rank 0. They are valid until the next run."""
        device = self.backend.settings.device
        self._progress.step += 1
        positions = [at for span in batch.spans for at in range(span.start, span.start + span.length)]
        tokens, places = upload([batch.tokens, positions], torch.int64, device)
        wanted = None if len(batch.wanted) == len(batch.tokens) else upload(batch.wanted, torch.int64, device)
        return self.model.forward(tokens, places, self.backend.begin(batch.spans), wanted, self._progress.advance)
