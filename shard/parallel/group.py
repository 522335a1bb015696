"""The ranks that run one model together."""

from collections.abc import Sequence

from torch import Tensor


class RankGroup:
    """A group of one, in which every collective is free."""

    size = 1

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums the tensor over the ranks, in place."""
        return tensor

    def broadcast(self, tensor: Tensor, source: int) -> None:
        """Overwrites the tensor with the source rank's. Within a step, call it only before the all-reduces."""

    def check_all_reduce_count(self, reductions: int) -> None:
        """Raises unless this rank has made that many all-reduces in this step."""

    def gather_columns(self, part: Tensor, widths: Sequence[int]) -> Tensor | None:
        """Joins the ranks' columns side by side on rank 0. The other ranks get None."""
        return part

    def minimum(self, value: int) -> int:
        """Waits for all ranks, and returns the least of their values."""
        return value

    def barrier(self) -> None:
        """Waits for all ranks."""
        self.minimum(0)

    def note_replay(self) -> None:
        """A graph has been launched. Its collectives run no Python, so they count as one."""

    def collectives_reached(self) -> int:
        """How many collectives the GPU itself had come to when it was last asked, or 0. It never waits."""
        return 0
