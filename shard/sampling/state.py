"""What the sampler must know about a sequence. All of it follows from the request and the tokens so far."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

from shard_kernels.sampling.request import NO_ROW, ROW
from shard_proto.v1.engine_pb2 import Sampling

_GREEDY_BELOW = 1e-5  # a temperature


class TokenBiases(NamedTuple):
    tokens: NDArray[numpy.int64]
    values: NDArray[numpy.float32]


class SamplingState:
    """It is worked out once, so that a step only joins those of its rows."""

    def __init__(self, sampling: Sampling, tokens: Sequence[int], prompt_length: int) -> None:
        """`tokens` is the sequence's own list, which grows."""
        self.tokens = tokens
        self.prompt_length = prompt_length
        self.settings = _pack(sampling)
        # A hash, since the choices of one call have consecutive seeds.
        self.seed_key = hashlib.blake2b(sampling.seed.to_bytes(8, "little"), digest_size=8).digest()
        self.alternatives = sampling.logprobs if sampling.HasField("logprobs") else None
        self.has_penalties = bool(
            sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        )

        self._min_tokens = sampling.min_tokens
        biases = dict(sampling.logit_bias)
        held_back = dict.fromkeys(sampling.stop_token_ids, -numpy.inf) if self._min_tokens else {}
        self._early_biases = _as_arrays(biases | held_back)
        self._biases = _as_arrays(biases)
        self.has_biases = self._early_biases is not None

    def biases_at(self, position: int) -> TokenBiases | None:
        """Before `min_tokens`, they rule out the stop tokens."""
        return self._early_biases if position < self._min_tokens else self._biases


@dataclass(slots=True)
class SamplingRow:
    """For one row of logits, which follows all of the sequence's tokens and then `draft`."""

    state: SamplingState
    position: int = 0  # of the token to be drawn, among the generated tokens
    seat: int = 0
    draft: Sequence[int] = ()
    allowed: bytes | None = None  # a grammar's bit for each token of the vocabulary


def _pack(sampling: Sampling) -> bytes:
    row = numpy.zeros(1, ROW)
    for field in ("top_p", "min_p", "top_k", "repetition_penalty", "presence_penalty", "frequency_penalty"):
        row[field] = getattr(sampling, field)
    row["temperature"] = sampling.temperature if sampling.temperature >= _GREEDY_BELOW else 0
    row["counts_row"] = NO_ROW
    row["mask_row"] = NO_ROW
    return row.tobytes()


def _as_arrays(biases: dict[int, float]) -> TokenBiases | None:
    if not biases:
        return None
    return TokenBiases(numpy.array(list(biases), numpy.int64), numpy.array(list(biases.values()), numpy.float32))
