"""One step's inputs on the device. Every part of a model gets this object, and keeps no state of a step itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from shard_kernels.page_table import Spans


class ImageEmbeddings(NamedTuple):
    """The rows of a step that stand for parts of images, and what they have in place of a token's embedding."""

    rows: Tensor
    embeddings: Tensor
    # Entry n is added to those rows after layer n. After the last layer it could reach no token of text, so it is not.
    additions: Sequence[Tensor] = ()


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
    # Booleans [rows, 1]: where partial LoRA is added, if anywhere. It always has as many rows as the hidden state.
    image_mask: Tensor | None = None
    layer_inputs: Tensor | None = None  # [row, layer, size], for Gemma 4; it too has the rows of the hidden state
    # For the layers with a window, if their pages are in a table of their own.
    window_metadata: Any = None
    spans: Spans | None = None  # on the host, so a step that a CUDA graph replays has none
    # From `Backend.begin_adapted`, if any row has an adapter: for the rows of the hidden state, and for `logit_rows`.
    adapted: Any = None
    adapted_logit_rows: Any = None

    def of_rows(self, rows: Tensor) -> "Step":
        """For the parts that work on each row alone, once the hidden state has only `logit_rows` left."""
        if self.image_mask is None and self.layer_inputs is None and self.adapted is None:
            return self
        image_mask = None if self.image_mask is None else self.image_mask[rows]
        layer_inputs = None if self.layer_inputs is None else self.layer_inputs[rows]
        return replace(self, image_mask=image_mask, layer_inputs=layer_inputs, adapted=self.adapted_logit_rows)

    def metadata_for(self, window: int) -> Any:
        return self.window_metadata if window and self.window_metadata is not None else self.attention_metadata
