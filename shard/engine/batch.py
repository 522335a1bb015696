"""What one step computes. It is all that the ranks after the first know."""

from collections.abc import Sequence
from typing import NamedTuple


class Span(NamedTuple):
    start: int
    length: int
    pages: Sequence[int]


class Batch(NamedTuple):
    tokens: Sequence[int]
    spans: Sequence[Span]
    wanted: Sequence[int]  # the rows whose logits are needed, each once

    @property
    def wants_all_in_order(self) -> bool:
        return list(self.wanted) == list(range(len(self.tokens)))
