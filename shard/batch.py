"""What one step computes, as plain values on the host. It is all that the ranks after the first know of a step.

A row is one token. The rows of all sequences in the batch stand one after another.
"""

from collections.abc import Sequence
from typing import NamedTuple

from shard_proto.v1.engine_pb2 import Crop


class Span(NamedTuple):
    """Consecutive tokens of one sequence, and the cache pages of that sequence up to the last of them."""

    start: int
    length: int
    pages: Sequence[int]


class ImageRows(NamedTuple):
    """Consecutive rows of a step that take their embeddings from a crop, starting at its `offset`."""

    row: int
    offset: int
    length: int
    crop: Crop


class Batch(NamedTuple):
    tokens: Sequence[int]  # one for each row
    spans: Sequence[Span]  # one for each sequence; their lengths add up to the number of rows
    logit_rows: Sequence[int]  # the rows whose logits are needed, each once, in the order in which they are returned
    images: Sequence[ImageRows] = ()

    @property
    def needs_all_logits(self) -> bool:
        """Whether `logit_rows` is every row in order, so that there is nothing to select."""
        return list(self.logit_rows) == list(range(len(self.tokens)))


def pages_for(tokens: int, page_size: int) -> int:
    """How many pages it takes to hold that many tokens."""
    return (tokens + page_size - 1) // page_size
