"""How tensor parallelism divides a model among ranks. Any number of ranks works, up to the number of heads."""

from dataclasses import dataclass
from math import lcm

_TENSOR_CORE_UNIT = 16  # matrix products whose sizes are multiples of this run on the tensor cores
_MOST_IMBALANCE = 1.05  # of the largest part to an even one, for the sake of whole groups


@dataclass(frozen=True)
class RankShare:
    """One rank's place among all, from which each part of the model works out what this rank holds."""

    rank: int
    ranks: int
    cut_unit: int = 1  # where the weight formats would rather be cut

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def is_last(self) -> bool:
        return self.rank == self.ranks - 1

    def items(self, count: int) -> range:
        """This rank's range of things that can be divided anywhere, such as the layers of a vision tower."""
        return divide(range(count), self.ranks)[self.rank]

    def features(self, count: int) -> range:
        """This rank's range of the outputs or inputs of a matrix."""
        return divide(range(count), self.ranks, self._unit_for(count))[self.rank]

    def _unit_for(self, count: int) -> int:
        """A cut inside a group makes a rank's groups as small as the unit, so the largest that is fair is taken."""
        unit = lcm(_TENSOR_CORE_UNIT, self.cut_unit)
        while unit % (2 * _TENSOR_CORE_UNIT) == 0:
            parts = divide(range(count), self.ranks, unit)
            if parts[-1] and len(parts[0]) * self.ranks <= _MOST_IMBALANCE * count:
                return unit
            unit //= 2
        return _TENSOR_CORE_UNIT if count >= self.ranks * _TENSOR_CORE_UNIT else 1


ONLY_RANK = RankShare(rank=0, ranks=1)
"""It holds the whole model."""


def rank_shares(ranks: int, cut_unit: int = 1) -> list[RankShare]:
    return [RankShare(rank, ranks, cut_unit) for rank in range(ranks)]


def divide(whole: range, parts: int, unit: int = 1) -> list[range]:
    """Consecutive parts that differ by at most one unit, the larger ones first."""
    units = -(-len(whole) // unit)
    units_each, larger_parts = divmod(units, parts)
    edges = [(index * units_each + min(index, larger_parts)) * unit for index in range(parts + 1)]
    return [whole[edges[index] : edges[index + 1]] for index in range(parts)]


def scaled(items: range, size: int) -> range:
    """The elements of these items, when each item has `size` of them."""
    return range(items.start * size, items.stop * size)


def shifted(items: range, offset: int) -> range:
    return range(items.start + offset, items.stop + offset)
