"""Writes an input's one answer down for the router."""

from collections.abc import Sequence

import numpy
from numpy.typing import NDArray

from shard.engine.results import add_error
from shard.engine.sequence import SequenceState
from shard_proto.v1.engine_pb2 import StepOutput

Vectors = NDArray[numpy.float32]

_NOT_FINITE = "the model produced non-finite numbers; if it runs in float16, set model.dtype to bfloat16 or float32"


def add_vector(output: StepOutput, sequence: SequenceState, vector: Vectors) -> None:
    if not numpy.isfinite(vector).all():
        add_error(output, sequence, _NOT_FINITE)
        return
    output.tokens.add(
        request=sequence.request,
        attempt=sequence.attempt,
        finish_reason="stop",
        cached_tokens=sequence.reused_tokens or 0,
        pooled=vector.astype("<f4", copy=False).tobytes(),
    )


class Refusals:
    """The inputs that no step could take, until the next output."""

    def __init__(self, max_context: int, vocab_size: int) -> None:
        self._max_context = max_context
        self._vocab_size = vocab_size
        self._reasons: dict[SequenceState, str] = {}

    def refuses(self, sequence: SequenceState) -> bool:
        """The router checks all of this. But in a cluster it may not know this replica's limit."""
        if reason := self._reason(sequence.tokens, is_pooled=sequence.pooling is not None):
            self._reasons[sequence] = reason
        return bool(reason)

    def forget(self, sequence: SequenceState) -> None:
        self._reasons.pop(sequence, None)

    def answer(self, output: StepOutput) -> list[SequenceState]:
        """Returns those that it has answered."""
        for sequence, reason in self._reasons.items():
            add_error(output, sequence, reason, is_client_error=True)
        return list(self._reasons)

    def _reason(self, tokens: Sequence[int], *, is_pooled: bool) -> str:
        if not is_pooled:
            return "this model embeds or reranks, and cannot generate text"
        if not 1 <= len(tokens) <= self._max_context:
            return f"the input has {len(tokens)} tokens, and this model takes from 1 to {self._max_context}"
        if max(tokens) >= self._vocab_size:
            return f"the input has the token {max(tokens)}, and this model has only {self._vocab_size}"
        return ""
