"""What the runner needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Tensor


class Model(ABC):
    cache_elements: int  # per token, on this rank

    @abstractmethod
    def allocate(self, pages: int) -> None:
        """Replaces the cache with an empty one."""

    @abstractmethod
    def forward(
        self, tokens: Tensor, positions: Tensor, step: Any, wanted: Tensor | None, layer_done: Callable[[], None]
    ) -> Tensor | None:
        """The fp32 logits of the wanted rows (None: all), on rank 0, if there are any."""
