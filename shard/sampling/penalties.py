"""Changes logits before the draw: penalties, a grammar's mask, logit bias and the hold on stop tokens."""

import torch
from torch import Tensor

from shard.sampling.counts import TokenCounts
from shard.sampling.row import SamplingRow
from shard_kernels.interface import upload


def has_penalties(row: SamplingRow) -> bool:
    """Whether `apply_penalties` has anything to do for this row."""
    sampling = row.sampling
    return bool(row.counts or row.forbidden is not None or sampling.logit_bias or row.position < sampling.min_tokens)


def apply_penalties(logits: Tensor, index: int, row: SamplingRow) -> None:
    """Changes `logits[index]` in place. A row that asks for nothing costs no work on the device."""
    if row.counts:
        _penalize_repeats(logits[index], row, row.counts)
    if row.forbidden is not None:
        _mask(logits[index], row.forbidden)
    if biases := _biases(row):
        _add_biases(logits[index], biases)


def _penalize_repeats(logits: Tensor, row: SamplingRow, token_counts: TokenCounts) -> None:
    """The repetition penalty counts the prompt's tokens too. The other two count only generated ones."""
    sampling = row.sampling
    tokens, counts = token_counts.with_draft(row.draft)
    seen = tokens.to(logits.device, non_blocking=True)
    values = logits[seen]
    if sampling.repetition_penalty != 1:
        values = torch.where(values > 0, values / sampling.repetition_penalty, values * sampling.repetition_penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:
        penalties = sampling.presence_penalty + counts.double() * sampling.frequency_penalty
        penalties = penalties.where(counts > 0, 0).to(logits.dtype)
        values = values - penalties.to(logits.device, non_blocking=True)
    logits[seen] = values


def _mask(logits: Tensor, forbidden: Tensor) -> None:
    on_device = forbidden[: len(logits)].to(logits.device, non_blocking=True)
    logits.masked_fill_(on_device, -torch.inf)


def _biases(row: SamplingRow) -> dict[int, float]:
    """What is to be added to the logits, by token."""
    sampling = row.sampling
    biases = dict(sampling.logit_bias) if sampling.logit_bias else {}
    if row.position < sampling.min_tokens:
        for token in sampling.stop_token_ids:
            biases[token] = -torch.inf
    return biases


def _add_biases(logits: Tensor, biases: dict[int, float]) -> None:
    tokens = upload(list(biases), torch.int64, logits.device)
    logits[tokens] += upload(list(biases.values()), logits.dtype, logits.device)
