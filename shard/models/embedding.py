"""A table with a row for each token, of which each rank has a part."""

from torch import Tensor

from shard.models.layers.binder import Binder
from shard.parallel.group import RankGroup
from shard_kernels.weights import Weight


class Embedding:
    def __init__(self, weight: Weight, vocab_size: int, binder: Binder, group: RankGroup) -> None:
        self._look_up = binder.backend.embedding(weight)
        self._own_tokens = binder.share.features(vocab_size)
        self._group = group

    def __call__(self, tokens: Tensor) -> Tensor:
        if self._group.size == 1:
            return self._look_up(tokens)
        # Each rank gives the rows of its own tokens, and zeros for the others.
        local = tokens - self._own_tokens.start
        clamped = local.clamp(0, len(self._own_tokens) - 1)
        x = self._look_up(clamped)
        on_other_rank = clamped != local
        return self._group.all_reduce(x.masked_fill_(on_other_rank[:, None], 0))
