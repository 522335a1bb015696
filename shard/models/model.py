"""What the runner needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from shard.architecture.cache import CacheSize, CacheSpec
from shard.architecture.spec import ModelSpec
from shard.formats.slices import MatrixSlice
from shard.models.step import Step
from shard_kernels.interface import AdaptableLinear

AdaptableLayer = tuple[Sequence[MatrixSlice], AdaptableLinear]
"""A linear layer, after this rank's part of each of its matrices."""


class Adaptable(NamedTuple):
    """Where a model takes adapters."""

    spec: ModelSpec
    layers: Sequence[AdaptableLayer]


class Model(ABC):
    caches: Sequence[CacheSpec]  # what its layers keep on this rank
    # Whether it keeps each seat's cache itself, outside the pages. Then a sequence's tokens come in order, each once,
    # from position 0 on: there are no drafts, and no prefix is reused. `caches` only says how much memory that takes.
    keeps_own_cache = False
    adaptable: Adaptable | None = None

    @abstractmethod
    def allocate(self, size: CacheSize) -> None:
        """Replaces the cache with an empty one."""

    def copy_state(self, source: int, target: int) -> None:  # noqa: B027
        """From one slot to another, in every recurrent layer."""

    def release(self, seat: int) -> None:  # noqa: B027
        """Tells a model that keeps its own cache that this seat's sequence has left."""

    @abstractmethod
    def forward(self, step: Step) -> Tensor | None:
        """Caches every row of the step. On rank 0, returns the float32 logits of its `logit_rows`, if it has any."""
