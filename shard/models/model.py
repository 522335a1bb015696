"""What the runner needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class Images(NamedTuple):
    """The rows of a step that stand for parts of images, and what they have in place of a token's embedding."""

    rows: Tensor
    embeddings: Tensor


class Model(ABC):
    cache_elements: int  # per token, on this rank

    @abstractmethod
    def allocate(self, pages: int) -> None:
        """Replaces the cache with an empty one."""

    @abstractmethod
    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        step: Any,
        wanted: Tensor | None,
        layer_done: Callable[[], None],
        images: Images | None = None,
    ) -> Tensor | None:
        """The fp32 logits of the wanted rows (None: all), on rank 0, if there are any."""
