"""The one decoder. A ModelSpec says which layers it has, a back end computes them, and a group joins the ranks."""

from dataclasses import replace

import torch
from torch import Tensor

from shard.architecture.cache import CacheSize
from shard.models.layers.binder import Binder
from shard.models.layers.layer import ALL_REDUCES_PER_LAYER, Layer
from shard.models.model import Model
from shard.models.step import Step
from shard.parallel.group import RankGroup
from shard_kernels.interface import Linear


class Decoder(Model):
    def __init__(self, binder: Binder, group: RankGroup) -> None:
        spec = binder.spec
        share = binder.share
        loader = binder.loader
        backend = binder.backend
        self._spec = spec
        self._group = group
        self.caches = spec.caches(share)

        # Each rank embeds and scores its own part of the vocabulary.
        vocabularies = [replace(share, rank=rank).features(spec.vocab_size) for rank in range(share.ranks)]
        self._first_own_token = vocabularies[share.rank].start
        self._own_token_count = len(vocabularies[share.rank])
        self._logit_widths = [len(vocabulary) for vocabulary in vocabularies]

        embedding = loader.matrix("embedding")
        self._embedding = backend.embedding(embedding)
        self._positions = loader.tensor("positions") if spec.names.positions else None
        self._layers = [Layer(layer, binder.within(str(index)), group) for index, layer in enumerate(spec.layers)]
        self._final_norm = backend.norm(binder.norm("final_norm"))
        head = embedding if spec.tied else loader.matrix("head")
        self._head = backend.linear(Linear([head]))

    def allocate(self, size: CacheSize) -> None:
        for layer in self._layers:
            layer.mixer.allocate(size.pages)

    def forward(self, step: Step) -> Tensor | None:
        if self._spec.adapter_rank:
            step = _with_adapters_at_images(step)
        *earlier_layers, last_layer = self._layers
        all_reduces = 1 + ALL_REDUCES_PER_LAYER * len(earlier_layers)  # the first is the embedding's

        residual = self._embed(step)
        delta = None
        for layer in earlier_layers:
            mixed = layer.mix(residual, delta, step)
            del delta  # it is in the residual now, and would add to the peak of memory
            delta = layer.finish(residual, mixed, step)
        mixed = last_layer.mix(residual, delta, step)
        del delta

        # Every row is in the cache by now, so only those that need logits go on.
        rows = step.logit_rows
        if rows is not None:
            if not len(rows):
                self._group.check_all_reduce_count(all_reduces)
                return None
            residual = residual[rows]
            mixed = mixed[rows]
            if step.adapter_mask is not None:
                step = replace(step, adapter_mask=step.adapter_mask[rows])

        delta = last_layer.finish(residual, mixed, step)
        self._group.check_all_reduce_count(all_reduces + ALL_REDUCES_PER_LAYER)
        return self._logits(self._final_norm(residual, delta))

    def _embed(self, step: Step) -> Tensor:
        x = self._look_up(step.tokens)
        if self._spec.embedding_scale != 1:
            x *= self._spec.embedding_scale
        if self._positions is not None:
            x += self._positions.index_select(0, step.positions)
        if step.images:
            x.index_copy_(0, step.images.rows, step.images.embeddings)
        return x

    def _look_up(self, tokens: Tensor) -> Tensor:
        if self._group.size == 1:
            return self._embedding(tokens)
        # Each rank gives the rows of its own tokens, and zeros for the others.
        local = tokens - self._first_own_token
        clamped = local.clamp(0, self._own_token_count - 1)
        x = self._embedding(clamped)
        on_other_rank = clamped != local
        return self._group.all_reduce(x.masked_fill_(on_other_rank[:, None], 0))

    def _logits(self, hidden: Tensor) -> Tensor | None:
        logits = self._group.gather_columns(self._head(hidden), self._logit_widths)
        if logits is None:  # only rank 0 gets them
            return None
        if cap := self._spec.logit_softcap:
            return (logits.float() / cap).tanh_().mul_(cap)
        return logits.float()


def _with_adapters_at_images(step: Step) -> Step:
    if step.images is None:
        return step
    mask = step.tokens.new_zeros(len(step.tokens), 1, dtype=torch.bool)
    return replace(step, adapter_mask=mask.index_fill_(0, step.images.rows, True))
