"""What a layer needs of its two parts. Each returns this rank's term of its result, which the layer then sums."""

from abc import ABC, abstractmethod

from torch import Tensor

from shard.architecture.cache import CacheSize
from shard.models.layers.binder import Projection
from shard.models.step import Step


class Mixer(ABC):
    """Its result is output(mix(x)). They are apart so that the last layer can drop rows between them."""

    output: Projection

    @abstractmethod
    def allocate(self, size: CacheSize) -> None:
        """Replaces the cache with an empty one."""

    def copy_state(self, source: int, target: int) -> None:  # noqa: B027
        """From one slot to another, if it is recurrent."""

    @abstractmethod
    def mix(self, x: Tensor, step: Step) -> Tensor:
        """Takes every row of the step, and leaves all of them in the cache."""


class FeedForward(ABC):
    @abstractmethod
    def forward(self, x: Tensor, step: Step) -> Tensor:
        """In the last layer, `x` has only the step's logit rows.

        It may be captured in a CUDA graph, so it must not read a tensor's values on the host. A product's result is
        overwritten by the next product of the same shape: use it or copy it before that.
        """

    def finish(self, summed: Tensor) -> Tensor:
        """Whatever has to wait until the ranks' terms have been summed."""
        return summed
