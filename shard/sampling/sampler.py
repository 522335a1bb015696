"""Chooses the next token for each row of logits: applies its penalties, then takes the likeliest or draws one.

A token depends only on the logits, the parameters, the tokens so far, the seed and the position. The sampler keeps no
state, so there is none to lose with a shard.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shard.sampling.draw import draw_tokens
from shard.sampling.logprobs import DeviceLogprobs, select_logprobs
from shard.sampling.penalties import apply_penalties
from shard.sampling.row import SamplingRow
from shard.sampling.transfer import HostValues
from shard_kernels.interface import upload
from shard_proto.v1.inference_pb2 import TokenLogprobs

_GREEDY_BELOW = 1e-5  # a temperature
_ROWS_PER_DRAW = 32  # sorting takes some 60 bytes for each logit


class SampledToken(NamedTuple):
    id: int | None  # None if the logits were not finite
    logprobs: TokenLogprobs | None


class DeviceTokens(NamedTuple):
    """A token for each row, still on the device. None of this shares memory with the logits."""

    ids: Tensor
    largest_logits: Tensor  # where one is not finite, the row's token means nothing
    logprobs: DeviceLogprobs | None = None
    logprob_rows: Sequence[int] = ()  # the rows that `logprobs` covers

    @property
    def tensors(self) -> list[Tensor]:
        """What must be transferred before `read`."""
        tensors = [self.ids, self.largest_logits]
        if self.logprobs is not None:
            tensors.append(self.logprobs.table)
        return tensors

    def read(self, host: HostValues) -> list[SampledToken]:
        logprobs = {}
        if self.logprobs is not None:
            logprobs = dict(zip(self.logprob_rows, self.logprobs.read(host), strict=True))
        largest_logits = host[self.largest_logits]
        tokens = []
        for index, number in enumerate(host[self.ids]):
            token_id = int(number) if math.isfinite(largest_logits[index]) else None
            tokens.append(SampledToken(token_id, logprobs.get(index)))
        return tokens


def sample(logits: Tensor, rows: Sequence[SamplingRow]) -> DeviceTokens:
    """Queues the choice of a token for each row. Overwrites `logits`."""
    logprob_rows = [index for index, row in enumerate(rows) if row.sampling.HasField("logprobs")]
    if not logprob_rows:
        return _choose_tokens(logits, rows)

    # The reported log-probabilities are the model's own, so they are taken before penalties and temperature.
    indices = upload(logprob_rows, torch.int64, logits.device)
    model_logprobs = logits[indices].log_softmax(-1)
    tokens = _choose_tokens(logits, rows)
    alternatives = [rows[index].sampling.logprobs for index in logprob_rows]
    logprobs = select_logprobs(model_logprobs, tokens.ids[indices], alternatives)
    return DeviceTokens(tokens.ids, tokens.largest_logits, logprobs, logprob_rows)


def _choose_tokens(logits: Tensor, rows: Sequence[SamplingRow]) -> DeviceTokens:
    for index, row in enumerate(rows):
        apply_penalties(logits, index, row)
    ids = _argmax(logits)
    largest_logits = logits.gather(1, ids[:, None])

    random_rows = [index for index, row in enumerate(rows) if row.sampling.temperature >= _GREEDY_BELOW]
    for start in range(0, len(random_rows), _ROWS_PER_DRAW):
        group = random_rows[start : start + _ROWS_PER_DRAW]
        indices = upload(group, torch.int64, logits.device)
        shifted = logits[indices] - largest_logits[indices]  # so that a low temperature cannot make them overflow
        ids[indices] = draw_tokens(shifted, [rows[index] for index in group])
    return DeviceTokens(ids, largest_logits)


def _argmax(logits: Tensor) -> Tensor:
    """A NaN counts as the largest logit."""
    if logits.is_cpu:  # NumPy's argmax is vectorised, and torch's is not
        return torch.from_numpy(logits.numpy().argmax(-1))
    return logits.argmax(-1)
