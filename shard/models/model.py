"""What the runner needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from shard.architecture.cache import KvCacheSpec
from shard.models.step import Step


class Model(ABC):
    caches: Sequence[KvCacheSpec]  # what each layer keeps on this rank

    @abstractmethod
    def allocate(self, pages: int) -> None:
        """Replaces the cache with an empty one."""

    @abstractmethod
    def forward(self, step: Step) -> Tensor | None:
        """Caches every row of the step. On rank 0, returns the float32 logits of its `logit_rows`, if it has any."""
