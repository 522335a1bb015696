"""What the sampler must know about one row of logits."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from shard_proto.v1.engine_pb2 import Sampling


class SamplingRow(NamedTuple):
    sampling: Sampling
    tokens: Sequence[int]  # the prompt, then what was generated
    prompt_length: int
    forbidden: Tensor | None = None  # a grammar's flag for each token of the vocabulary, on the host

    @property
    def position(self) -> int:
        """The position of the token to be drawn, among the generated tokens."""
        return len(self.tokens) - self.prompt_length
