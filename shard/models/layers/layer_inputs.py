"""Computes Gemma 4's per-layer embeddings, and the small branch by which each layer takes its own in."""

from torch import Tensor

from shard.architecture.layers.layer_inputs import LayerInputsSpec
from shard.models.embedding import Embedding
from shard.models.layers.binder import Binder
from shard.models.step import Step
from shard.parallel.group import RankGroup


class LayerInputs:
    def __init__(self, spec: LayerInputsSpec, binder: Binder, group: RankGroup) -> None:
        self._spec = spec
        self._table = Embedding(binder.loader.matrix(f"{binder.prefix}table"), spec.vocab_size, binder, group)
        self._projection = binder.projection("projection")
        self._norm = binder.norm_op("norm")

    def __call__(self, embeddings: Tensor, step: Step) -> Tensor:
        """For `Step.layer_inputs`."""
        spec = self._spec
        rows, hidden_size = embeddings.shape
        tokens = step.tokens.index_fill(0, step.images.rows, spec.image_token) if step.images else step.tokens
        inputs = self._table(tokens).mul_(spec.size**0.5).view(-1, spec.size)
        projected = self._projection(embeddings, step).mul_(hidden_size**-0.5).view(-1, spec.size)
        inputs += self._norm(projected, None)
        return inputs.mul_(2**-0.5).view(rows, -1, spec.size)


class InputBranch:
    def __init__(self, spec: LayerInputsSpec, binder: Binder, layer: int) -> None:
        self._layer = layer
        self._gate = binder.projection("gate", activation=spec.activation)
        self._projection = binder.projection("projection")
        self._norm = binder.norm_op("norm")

    def forward(self, x: Tensor, step: Step) -> Tensor:
        assert step.layer_inputs is not None
        gated = self._gate(x, step).mul_(step.layer_inputs[:, self._layer])
        return self._norm(self._projection(gated, step), None)
