"""What the sampler must know about one row of logits."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from shard.sampling.counts import TokenCounts
from shard_proto.v1.engine_pb2 import Sampling


class SamplingRow(NamedTuple):
    sampling: Sampling
    position: int  # of the token to be drawn, among the generated tokens
    counts: TokenCounts | None = None  # if the sampling has a penalty
    draft: Sequence[int] = ()  # the tokens just before this row that are only guessed, and so not in `counts`
    forbidden: Tensor | None = None  # a grammar's flag for each token of the vocabulary, on the host
