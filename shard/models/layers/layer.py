"""A layer: a mixer and a feed-forward part, each with its norms, and each summed over the ranks."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from shard.architecture.layers.attention import AttentionSpec
from shard.architecture.layers.base import FeedForwardSpec, LayerSpec, MixerSpec
from shard.architecture.layers.mlp import MlpSpec
from shard.models.layers.attention import SelfAttention
from shard.models.layers.base import FeedForward, Mixer
from shard.models.layers.binder import Binder
from shard.models.layers.mlp import Mlp
from shard.models.step import Step
from shard.parallel.group import RankGroup
from shard_kernels.interface import NormOp

# The operation of each kind of part. A new kind is entered here.
MIXERS: dict[type[MixerSpec], Callable[[Any, Binder], Mixer]] = {AttentionSpec: SelfAttention}
FEED_FORWARDS: dict[type[FeedForwardSpec], Callable[[Any, Binder], FeedForward]] = {MlpSpec: Mlp}

ALL_REDUCES_PER_LAYER = 2


class Layer:
    """A part's result is not added to the residual at once. The next norm adds it, in the same pass."""

    def __init__(self, spec: LayerSpec, binder: Binder, group: RankGroup) -> None:
        def norm(key: str) -> NormOp:
            return binder.backend.norm(binder.norm(key))

        self._group = group
        self._before_mixer = norm("before_mixer")
        self.mixer = MIXERS[type(spec.mixer)](spec.mixer, binder.within("mixer"))
        self._after_mixer = norm("after_mixer") if spec.norms.after_mixer else None
        self._before_feed_forward = norm("before_feed_forward")
        self._feed_forward = FEED_FORWARDS[type(spec.feed_forward)](spec.feed_forward, binder.within("feed_forward"))
        self._after_feed_forward = norm("after_feed_forward") if spec.norms.after_feed_forward else None

    def mix(self, residual: Tensor, delta: Tensor | None, step: Step) -> Tensor:
        """The half that needs every row. It adds `delta`, the previous layer's result, to the residual in place."""
        return self.mixer.mix(self._before_mixer(residual, delta), step)

    def finish(self, residual: Tensor, mixed: Tensor, step: Step) -> Tensor:
        """The half that works on each row alone. It returns what is yet to be added to the residual."""
        delta = self._group.all_reduce(self.mixer.output(mixed, step))
        if self._after_mixer:
            delta = self._after_mixer(delta, None)
        normalized = self._before_feed_forward(residual, delta)
        delta = self._group.all_reduce(self._feed_forward.forward(normalized, step))
        if self._after_feed_forward:
            delta = self._after_feed_forward(delta, None)
        step.layer_done()
        return delta
