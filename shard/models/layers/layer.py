"""A layer: a mixer and a feed-forward part, each with its norms, and each summed over the ranks."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from shard.architecture.layers.attention import AttentionSpec
from shard.architecture.layers.base import FeedForwardSpec, MixerSpec
from shard.architecture.layers.delta_net import DeltaNetSpec
from shard.architecture.layers.latent_attention import LatentAttentionSpec
from shard.architecture.layers.mixture import MixtureSpec, SideBySideSpec
from shard.architecture.layers.mlp import MlpSpec
from shard.models.layers.attention import SelfAttention
from shard.models.layers.base import FeedForward, Mixer
from shard.models.layers.binder import Binder
from shard.models.layers.delta_net import GatedDeltaNet
from shard.models.layers.latent_attention import LatentAttention
from shard.models.layers.layer_inputs import InputBranch
from shard.models.layers.mixture import Mixture, SideBySide
from shard.models.layers.mlp import Mlp
from shard.models.step import Step
from shard.parallel.group import RankGroup
from shard_kernels.interface import NormOp

# The operation of each kind of part. A new kind is entered here.
MIXERS: dict[type[MixerSpec], Callable[[Any, Binder], Mixer]] = {
    AttentionSpec: SelfAttention,
    DeltaNetSpec: GatedDeltaNet,
    LatentAttentionSpec: LatentAttention,
}
FEED_FORWARDS: dict[type[FeedForwardSpec], Callable[[Any, Binder], FeedForward]] = {
    MixtureSpec: Mixture,
    MlpSpec: Mlp,
    SideBySideSpec: SideBySide,
}

ALL_REDUCES_PER_LAYER = 2


class Layer:
    """A part's result is not added to the residual at once. The next norm adds it, in the same pass."""

    def __init__(self, index: int, model_binder: Binder, group: RankGroup) -> None:
        model = model_binder.spec
        spec = model.layers[index]
        binder = model_binder.within(str(index))

        def norm(key: str) -> NormOp | None:
            return binder.norm_op(key) if getattr(spec.norms, key) else None

        self._group = group
        self._branch_scale = model.branch_scale
        self._before_mixer = binder.norm_op("before_mixer")
        self.mixer = MIXERS[type(spec.mixer)](spec.mixer, binder.within("mixer"))
        self._after_mixer = norm("after_mixer")
        self._before_feed_forward = norm("before_feed_forward") or _add
        self._feed_forward = FEED_FORWARDS[type(spec.feed_forward)](spec.feed_forward, binder.within("feed_forward"))
        self._after_feed_forward = norm("after_feed_forward")
        self._input = InputBranch(model.layer_inputs, binder.within("input"), index) if model.layer_inputs else None
        self._scalar = float(binder.tensor("scalar")) if spec.scalar else 1.0

    def mix(self, residual: Tensor, delta: Tensor | None, step: Step) -> Tensor:
        """The half that needs every row. It adds `delta`, the previous layer's result, to the residual in place."""
        return self.mixer.mix(self._before_mixer(residual, delta), step)

    def finish(self, residual: Tensor, mixed: Tensor, step: Step) -> Tensor | None:
        """The half that works on each row alone. It returns what is yet to be added to the residual, if anything."""
        delta = self._group.all_reduce(self.mixer.output(mixed, step))
        if self._after_mixer:
            delta = self._after_mixer(delta, None)
        if self._branch_scale != 1:
            delta *= self._branch_scale

        normalized = self._before_feed_forward(residual, delta)
        delta = self._feed_forward.finish(self._group.all_reduce(self._feed_forward.forward(normalized, step)))
        if self._after_feed_forward:
            delta = self._after_feed_forward(delta, None)
        if self._branch_scale != 1:
            delta *= self._branch_scale

        if self._input:
            delta = self._input.forward(residual.add_(delta), step)
        step.layer_done()
        if self._scalar == 1:
            return delta
        residual.add_(delta).mul_(self._scalar)
        return None


def _add(x: Tensor, delta: Tensor | None) -> Tensor:
    """In place of a norm."""
    return x if delta is None else x.add_(delta)
