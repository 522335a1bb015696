"""One step's inputs on the device. Every part of a model gets this object, and keeps no state of a step itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from shard_kernels.page_table import Spans


class ImageEmbeddings(NamedTuple):
    """The rows of a step that stand for parts of images, and what they have in place of a token's embedding."""

    rows: Tensor
    embeddings: Tensor
    additions: Sequence[Tensor] = ()  # entry n is added to those rows after layer n


def _unwatched() -> None:
    """For a step whose progress nobody counts."""


@dataclass(frozen=True, slots=True)
class Step:
    """A row is one token. The rows of all sequences in the step stand one after another."""

    tokens: Tensor
    positions: Tensor
    attention_metadata: Any  # from `Backend.begin`: where each row's sequence has its cache
    logit_rows: Tensor | None = None  # None means every row, in order
    images: ImageEmbeddings | None = None
    layer_done: Callable[[], None] = _unwatched  # reports progress to the supervisor
    # Booleans [rows, 1]: where LoRA terms are added, if anywhere. It always has as many rows as the hidden state.
    adapter_mask: Tensor | None = None
    # For the layers with a window, if their pages are in a table of their own.
    window_metadata: Any = None
    spans: Spans | None = None  # on the host, so a step that a CUDA graph replays has none

    def metadata_for(self, window: int) -> Any:
        return self.window_metadata if window and self.window_metadata is not None else self.attention_metadata
