"""Paired measurements. The two of a pair see nearly the same machine, so their ratio is steadier than either."""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median
from typing import TypeVar

Outcome = TypeVar("Outcome")


def take_turns(index: int, ours: Callable[[], Outcome], theirs: Callable[[], Outcome]) -> tuple[Outcome, Outcome]:
    """Runs both, and returns our outcome and then theirs. Ours goes first only in pairs with an even index."""
    if index % 2 == 0:
        our_outcome = ours()
        their_outcome = theirs()
    else:
        their_outcome = theirs()
        our_outcome = ours()
    return our_outcome, their_outcome


@dataclass
class Pairs:
    """The values of one figure on two sides."""

    ours: list[float] = field(default_factory=list)
    theirs: list[float] = field(default_factory=list)
    ratios: list[float] = field(default_factory=list)  # ours divided by theirs

    def add(self, ours: float, theirs: float) -> None:
        self.ours.append(ours)
        self.theirs.append(theirs)
        self.ratios.append(ours / theirs)

    def median_ratio(self) -> float:
        return median(self.ratios)

    def ratio_range(self) -> str:
        return f"{min(self.ratios):.2f} to {max(self.ratios):.2f}"
