"""The one decoder. A ModelSpec says which layers it has, a back end computes them, and a group joins the ranks."""

from dataclasses import replace

import torch
from torch import Tensor

from shard.architecture.cache import CacheSize
from shard.models.embedding import Embedding
from shard.models.layers.binder import Binder
from shard.models.layers.layer import ALL_REDUCES_PER_LAYER, Layer
from shard.models.layers.layer_inputs import LayerInputs
from shard.models.model import Adaptable, Model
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
        self._logit_widths = [len(vocabulary) for vocabulary in vocabularies]

        embedding = loader.matrix("embedding")
        self._embedding = Embedding(embedding, spec.vocab_size, binder, group)
        self._positions = loader.tensor("positions") if spec.names.positions else None
        self._layer_inputs = None
        if spec.layer_inputs:
            self._layer_inputs = LayerInputs(spec.layer_inputs, binder.within("layer_inputs"), group)
        self._layers = [Layer(index, binder, group) for index in range(len(spec.layers))]
        self._final_norm = binder.norm_op("final_norm")
        head = embedding if spec.tied else loader.matrix("head")
        self._head = backend.linear(Linear([head]))
        self.adaptable = Adaptable(spec, binder.adaptable_layers)

    def allocate(self, size: CacheSize) -> None:
        for layer in self._layers:
            layer.mixer.allocate(size)

    def copy_state(self, source: int, target: int) -> None:
        for layer in self._layers:
            layer.mixer.copy_state(source, target)

    def forward(self, step: Step) -> Tensor | None:
        hidden = self.hidden_states(step)
        return None if hidden is None else self._logits(hidden)

    def hidden_states(self, step: Step) -> Tensor | None:
        """Like `forward`, but it stops before the head, and every rank gets the result."""
        if self._spec.adapter_rank:
            step = _with_image_mask(step)
        *earlier_layers, last_layer = self._layers
        embeddings = 2 if self._layer_inputs else 1
        all_reduces = embeddings + ALL_REDUCES_PER_LAYER * len(earlier_layers)

        residual = self._embed(step)
        if self._layer_inputs:
            step = replace(step, layer_inputs=self._layer_inputs(residual, step))
        delta = None
        for index, layer in enumerate(earlier_layers):
            mixed = layer.mix(residual, delta, step)
            del delta  # it is in the residual now, and would add to the peak of memory
            delta = layer.finish(residual, mixed, step)
            if step.images and index < len(step.images.additions):
                residual.index_add_(0, step.images.rows, step.images.additions[index])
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
            step = step.of_rows(rows)

        delta = last_layer.finish(residual, mixed, step)
        self._group.check_all_reduce_count(all_reduces + ALL_REDUCES_PER_LAYER)
        return self._final_norm(residual, delta)

    def _embed(self, step: Step) -> Tensor:
        x = self._embedding(step.tokens)
        if self._spec.embedding_scale != 1:
            x *= self._spec.embedding_scale
        if self._positions is not None:
            x += self._positions.index_select(0, step.positions)
        if step.images:
            x.index_copy_(0, step.images.rows, step.images.embeddings)
        return x

    def _logits(self, hidden: Tensor) -> Tensor | None:
        logits = self._group.gather_columns(self._head(hidden), self._logit_widths)
        if logits is None:  # only rank 0 gets them
            return None
        logits = logits.float()
        if self._spec.logit_divisor != 1:
            logits /= self._spec.logit_divisor
        if cap := self._spec.logit_softcap:
            return (logits / cap).tanh_().mul_(cap)
        return logits


def _with_image_mask(step: Step) -> Step:
    if step.images is None:
        return step
    mask = step.tokens.new_zeros(len(step.tokens), 1, dtype=torch.bool)
    return replace(step, image_mask=mask.index_fill_(0, step.images.rows, True))
