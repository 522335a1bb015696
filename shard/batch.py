"""What one step computes. It is all that the ranks after the first know."""

from collections.abc import Sequence
from typing import NamedTuple

from shard_proto.v1.engine_pb2 import Crop


class Span(NamedTuple):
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
    tokens: Sequence[int]
    spans: Sequence[Span]
    logit_rows: Sequence[int]  # the rows whose logits are needed, each once
    images: Sequence[ImageRows] = ()

    @property
    def wants_all_in_order(self) -> bool:
        return list(self.logit_rows) == list(range(len(self.tokens)))
