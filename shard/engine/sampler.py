"""Chooses tokens, on the device, with one transfer to the host.

A choice depends only on the logits, the parameters, the tokens so far and (seed, position): there is no state to
lose. Top-k, top-p and min-p each give a least probability; the draw walks the surviving tokens in order of id,
so no result depends on how a sort breaks ties.
"""

import hashlib
import struct
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from shard_kernels.interface import upload
from shard_proto.v1.engine_pb2 import Sampling
from shard_proto.v1.inference_pb2 import TokenLogprobs

_GREEDY_BELOW = 1e-5
_FIRST_CANDIDATES = 128
_ROWS_AT_ONCE = 32  # sorting takes some 60 bytes for each logit


class Draw(NamedTuple):
    sampling: Sampling
    tokens: Sequence[int]  # the prompt, then what was generated
    prompt_length: int
    forbidden: Tensor | None = None  # by a grammar

    @property
    def position(self) -> int:
        return len(self.tokens) - self.prompt_length


class Choice(NamedTuple):
    token: int | None  # None if the logits were not finite
    logprobs: TokenLogprobs | None


def sample(logits: Tensor, draws: Sequence[Draw]) -> list[Choice]:
    """Overwrites `logits`. Log-probabilities are the model's own, before penalties and temperature."""
    device = logits.device
    reported = [row for row, draw in enumerate(draws) if draw.sampling.HasField("logprobs")]
    logprobs = logits[upload(reported, torch.int64, device)].log_softmax(-1) if reported else None
    for row, draw in enumerate(draws):
        _adjust(logits, row, draw)
    # NumPy's argmax is vectorised and torch's is not. Both take a NaN as the largest.
    tokens = torch.from_numpy(logits.numpy().argmax(-1)) if device.type == "cpu" else logits.argmax(-1)
    peaks = logits.gather(1, tokens[:, None])
    random = [row for row, draw in enumerate(draws) if draw.sampling.temperature >= _GREEDY_BELOW]
    for start in range(0, len(random), _ROWS_AT_ONCE):
        rows = upload(some := random[start : start + _ROWS_AT_ONCE], torch.int64, device)
        tokens[rows] = _draw(logits[rows] - peaks[rows], [draws[row] for row in some])

    results = [tokens, peaks]
    widest = min(logits.shape[1], max((draws[row].sampling.logprobs for row in reported), default=0))
    if logprobs is not None:
        own = logprobs.gather(1, tokens[upload(reported, torch.int64, device), None])
        values, ids = logprobs.topk(widest)
        results.append(torch.cat([own.double(), values.double(), ids.double()], dim=1))
    numbers = iter(torch.cat([each.double().flatten() for each in results]).tolist())

    chosen, finite = (list(islice(numbers, len(draws))), [peak - peak == 0 for peak in islice(numbers, len(draws))])
    details: dict[int, TokenLogprobs] = {}
    for row in reported:
        logprob, top, top_ids = next(numbers), list(islice(numbers, widest)), list(islice(numbers, widest))
        count = draws[row].sampling.logprobs
        details[row] = TokenLogprobs(logprob=logprob, top_logprobs=top[:count], top_token_ids=map(int, top_ids[:count]))
    return [Choice(int(token) if finite[row] else None, details.get(row)) for row, token in enumerate(chosen)]


def score(logits: Tensor, tokens: Sequence[int], alternatives: int) -> list[TokenLogprobs]:
    """Of tokens that are given, one per row."""
    logprobs = logits.log_softmax(-1)
    own = logprobs.gather(1, upload(tokens, torch.int64, logits.device)[:, None])[:, 0]
    values, ids = logprobs.topk(min(alternatives, logits.shape[1]))
    rows = zip(own.tolist(), values.tolist(), ids.tolist(), strict=True)
    return [TokenLogprobs(logprob=logprob, top_logprobs=top, top_token_ids=top_ids) for logprob, top, top_ids in rows]


def uniform(seed: int, position: int) -> float:
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 12) / (1 << 52)


def _adjust(logits: Tensor, row: int, draw: Draw) -> None:
    sampling, device = draw.sampling, logits.device
    if (penalty := sampling.repetition_penalty) != 1:
        seen = upload(list(set(draw.tokens)), torch.int64, device)
        values = logits[row, seen]
        logits[row, seen] = torch.where(values > 0, values / penalty, values * penalty)
    if draw.forbidden is not None:
        logits[row].masked_fill_(draw.forbidden[: logits.shape[1]].to(device, non_blocking=True), -torch.inf)
    shifts = dict(sampling.logit_bias)
    if sampling.presence_penalty or sampling.frequency_penalty:
        for token, count in Counter(draw.tokens[draw.prompt_length :]).items():
            shifts[token] = shifts.get(token, 0) - sampling.presence_penalty - count * sampling.frequency_penalty
    if draw.position < sampling.min_tokens:
        shifts |= dict.fromkeys(sampling.stop_token_ids, -torch.inf)
    if shifts:
        logits[row, upload(list(shifts), torch.int64, device)] += upload(list(shifts.values()), logits.dtype, device)


def _draw(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    def column(values: list[float], dtype: torch.dtype = torch.float32) -> Tensor:
        return upload(values, dtype, logits.device)[:, None]

    settings = [draw.sampling for draw in draws]
    probabilities = (logits / column([each.temperature for each in settings])).softmax(-1)
    least = probabilities.amax(-1, keepdim=True) * column([each.min_p for each in settings])
    if limited := [row for row, each in enumerate(settings) if each.top_k or each.top_p < 1]:
        rows = upload(limited, torch.int64, logits.device)
        least[rows] = least[rows].maximum(_least_kept(probabilities[rows], [settings[row] for row in limited]))
    totals = probabilities.masked_fill_(probabilities < least, 0).cumsum(-1, dtype=torch.float64)
    points = column([uniform(draw.sampling.seed, draw.position) for draw in draws], torch.float64) * totals[:, -1:]
    return torch.searchsorted(totals, points, right=True)[:, 0].clamp_(max=logits.shape[1] - 1)


def _least_kept(probabilities: Tensor, settings: Sequence[Sampling]) -> Tensor:
    """The probability of the last token inside top-k, and inside top-p of what top-k leaves."""
    vocab, device = probabilities.shape[1], probabilities.device
    top_k = upload([min(each.top_k, vocab) for each in settings], torch.int64, device)[:, None]
    top_p = upload([each.top_p for each in settings], torch.float64, device)[:, None]
    # A few candidates usually reach top-p. Finding out would cost a GPU a synchronisation, so it sorts.
    count = max(each.top_k or (_FIRST_CANDIDATES if device.type == "cpu" else vocab) for each in settings)
    while True:
        best = probabilities.topk(min(count, vocab)).values
        totals = best.cumsum(-1, dtype=torch.float64)
        mass = top_p * torch.where(top_k > 0, totals.gather(1, (top_k - 1).clamp(min=0)), 1.0)
        if count >= vocab or device.type != "cpu" or bool((totals[:, -1:] >= mass).all()):
            return best.gather(1, torch.searchsorted(totals, mass).clamp_(max=best.shape[1] - 1))
        count *= 16
