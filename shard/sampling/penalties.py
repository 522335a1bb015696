"""Changes logits before the draw: penalties, a grammar's mask, logit bias and the hold on stop tokens."""

from collections import Counter

import torch
from torch import Tensor

from shard.sampling.row import SamplingRow
from shard_kernels.interface import upload


def has_penalties(row: SamplingRow) -> bool:
    """Whether `apply_penalties` has anything to do for this row."""
    sampling = row.sampling
    return bool(
        sampling.repetition_penalty != 1
        or row.forbidden is not None
        or sampling.logit_bias
        or sampling.presence_penalty
        or sampling.frequency_penalty
        or row.position < sampling.min_tokens
    )


def apply_penalties(logits: Tensor, index: int, row: SamplingRow) -> None:
    """Changes `logits[index]` in place. A row that asks for nothing costs no work on the device."""
    if row.sampling.repetition_penalty != 1:
        _penalize_repetition(logits[index], row)
    if row.forbidden is not None:
        _mask(logits[index], row.forbidden)
    if biases := _biases(row):
        _add_biases(logits[index], biases)


def _penalize_repetition(logits: Tensor, row: SamplingRow) -> None:
    """Unlike the presence and frequency penalties, this one counts the prompt's tokens too."""
    penalty = row.sampling.repetition_penalty
    seen = upload(list(set(row.tokens)), torch.int64, logits.device)
    values = logits[seen]
    logits[seen] = torch.where(values > 0, values / penalty, values * penalty)


def _mask(logits: Tensor, forbidden: Tensor) -> None:
    on_device = forbidden[: len(logits)].to(logits.device, non_blocking=True)
    logits.masked_fill_(on_device, -torch.inf)


def _biases(row: SamplingRow) -> dict[int, float]:
    """What is to be added to the logits, by token."""
    sampling = row.sampling
    biases = dict(sampling.logit_bias) if sampling.logit_bias else {}
    if sampling.presence_penalty or sampling.frequency_penalty:
        counts = Counter(row.tokens[row.prompt_length :])
        for token, count in counts.items():
            biases[token] = biases.get(token, 0) - sampling.presence_penalty - count * sampling.frequency_penalty
    if row.position < sampling.min_tokens:
        for token in sampling.stop_token_ids:
            biases[token] = -torch.inf
    return biases


def _add_biases(logits: Tensor, biases: dict[int, float]) -> None:
    tokens = upload(list(biases), torch.int64, logits.device)
    logits[tokens] += upload(list(biases.values()), logits.dtype, logits.device)
