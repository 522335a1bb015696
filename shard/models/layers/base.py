"""What a layer needs of its two parts. Each returns this rank's term of its result, which the layer then sums."""

from abc import ABC, abstractmethod

from torch import Tensor

from shard.models.layers.binder import Projection
from shard.models.step import Step


class Mixer(ABC):
    """Its result is output(mix(x)). They are apart so that the last layer can drop rows between them."""

    output: Projection

    @abstractmethod
    def allocate(self, pages: int) -> None:
        """Replaces the cache with an empty one."""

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
