"""Which tokens a sequence holds, and how often it has generated each. Penalties need both at every step."""

from array import array
from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from shard_proto.v1.engine_pb2 import Sampling


def counts_tokens(sampling: Sampling) -> bool:
    return bool(sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty)


class TokenCounts:
    """Grows by a token at a time, so that no step has to go through the whole sequence."""

    def __init__(self, prompt: Iterable[int], generated: Iterable[int] = ()) -> None:
        generated_counts = Counter(generated)
        # Side by side: each distinct token, and how often it was generated. For one of the prompt's that may be 0.
        self._tokens = array("q", {*prompt, *generated_counts})
        self._counts = array("q", [generated_counts[token] for token in self._tokens])
        self._indexes = {token: index for index, token in enumerate(self._tokens)}

    def add(self, token: int) -> None:
        if token in self._indexes:
            self._counts[self._indexes[token]] += 1
            return
        self._indexes[token] = len(self._tokens)
        self._tokens.append(token)
        self._counts.append(1)

    def with_draft(self, draft: Iterable[int]) -> tuple[Tensor, Tensor]:
        """The distinct tokens and their counts, on the host, as they would be with the draft's tokens added."""
        tokens = self._tokens[:]
        counts = self._counts[:]
        for token, count in Counter(draft).items():
            if token in self._indexes:
                counts[self._indexes[token]] += count
            else:
                tokens.append(token)
                counts.append(count)
        return torch.frombuffer(tokens, dtype=torch.int64), torch.frombuffer(counts, dtype=torch.int64)
