"""The ranks that run one model together."""

from torch import Tensor


class Group:
    """A group of one."""

    size = 1

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums over the ranks, in place."""
        return tensor

    def gather_columns(self, logits: Tensor) -> Tensor | None:
        """Joins the ranks' parts of the vocabulary, on rank 0."""
        return logits
