"""The sequences on which a route must give the logits of transformers' own pass without a cache."""

import torch
from torch import Tensor

from shard.via_transformers.sequences import SequenceRunner
from shard_kernels.interface import BackendSettings

# How far a route's logits may be from those, as a fraction of the largest.
_TOLERANCE = {torch.float32: 0.01, torch.float16: 0.05, torch.bfloat16: 0.2}
# Between them they have a long and a short first chunk, and several tokens and one after either.
_CHUNK_SIZES = ((5, 2, 1), (1, 1, 4))
_FIRST_TOKEN = 10


class Trial:
    def __init__(self, runner: SequenceRunner, settings: BackendSettings) -> None:
        self.chunk_sizes = _CHUNK_SIZES
        self._tolerance = _TOLERANCE[settings.coarsest_dtype]
        lengths = [sum(sizes) for sizes in _CHUNK_SIZES]
        tokens = torch.arange(sum(lengths), device=settings.device) + _FIRST_TOKEN
        self.sequences: tuple[Tensor, ...] = torch.split(tokens, lengths)
        self._expected = [runner.uncached(sequence) for sequence in self.sequences]

    def flaw(self, logits: Tensor, sequence: int) -> str:
        """Nothing if these are that sequence's logits."""
        expected = self._expected[sequence]
        if not expected.isfinite().all():
            return "transformers itself gives logits that are not finite"
        error = float((logits - expected).abs().max())
        largest = float(expected.abs().max())
        if error <= self._tolerance * largest:  # which a NaN is not
            return ""
        return f"its logits are off by {error:.2g}, where the largest is {largest:.2g}"
