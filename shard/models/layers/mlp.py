"""Computes the dense feed-forward part."""

from torch import Tensor

from shard.architecture.layers.mlp import MlpSpec
from shard.models.layers.base import FeedForward
from shard.models.layers.binder import Binder
from shard.models.step import Step


class Mlp(FeedForward):
    def __init__(self, spec: MlpSpec, binder: Binder) -> None:
        keys = ("gate", "up") if spec.gated else ("up",)
        self._up = binder.projection(*keys, activation=spec.activation, gated=spec.gated)
        self._down = binder.projection("down")

    def forward(self, x: Tensor, step: Step) -> Tensor:
        return self._down(self._up(x, step), step)
