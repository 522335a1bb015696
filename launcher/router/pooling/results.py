"""From the vectors that shards give to what the client asked for. They are little-endian, as every host here is."""

import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple


class VectorForm(NamedTuple):
    dimensions: int
    normalises: bool

    def apply(self, pooled: bytes) -> "array[float]":
        vector = array("f", pooled)[: self.dimensions]
        if self.normalises and (length := math.hypot(*vector)):
            return array("f", [number / length for number in vector])
        return vector


class Ranking(NamedTuple):
    top_n: int
    applies_sigmoid: bool

    def best_first(self, scores: Sequence[float]) -> list[tuple[int, float]]:
        """Each document's index and relevance. The order is that of the scores, which a sigmoid may round to ties."""
        indexes = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: self.top_n]
        return [(index, _sigmoid(scores[index]) if self.applies_sigmoid else scores[index]) for index in indexes]


def score_of(pooled: bytes) -> float:
    return array("f", pooled)[0]


def _sigmoid(score: float) -> float:
    small = math.exp(-abs(score))  # which cannot overflow
    return (1 if score >= 0 else small) / (1 + small)
