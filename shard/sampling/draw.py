"""Draws a random token for each row, under its temperature, top-k, top-p and min-p.

Top-k, top-p and min-p each give a threshold on a token's probability. The draw walks the tokens that reach it in
order of id, so that no result depends on how a sort breaks ties.
"""

import hashlib
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from shard.sampling.row import SamplingRow
from shard_kernels.interface import upload
from shard_proto.v1.engine_pb2 import Sampling

_FRACTION_BITS = 52  # of a float64
# On the CPU, top-p looks at this many of the likeliest tokens, and at so many times more whenever they fall short.
_FIRST_CANDIDATES = 128
_CANDIDATE_GROWTH = 16


def draw_tokens(logits: Tensor, rows: Sequence[SamplingRow]) -> Tensor:
    """One token id for each row of logits."""
    device = logits.device
    samplings = [row.sampling for row in rows]
    temperatures = _column([sampling.temperature for sampling in samplings], torch.float32, device)
    probabilities = (logits / temperatures).softmax(-1)
    thresholds = _thresholds(probabilities, samplings)
    probabilities.masked_fill_(probabilities < thresholds, 0)

    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    uniforms = _column([_uniform(row.sampling.seed, row.position) for row in rows], torch.float64, device)
    points = uniforms * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, points, right=True)[:, 0]
    return tokens.clamp_(max=logits.shape[1] - 1)  # a row of NaN points past the end


def _uniform(seed: int, position: int) -> float:
    """A number in [0, 1). It is a hash and not a generator's next value, so a resumed stream draws the same ones."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=8).digest()
    fraction = int.from_bytes(digest, "little") >> (64 - _FRACTION_BITS)
    return fraction / (1 << _FRACTION_BITS)


def _thresholds(probabilities: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """The least probability that a token of each row needs in order to be drawn."""
    device = probabilities.device
    min_p = _column([sampling.min_p for sampling in samplings], torch.float32, device)
    thresholds = probabilities.amax(-1, keepdim=True) * min_p
    truncated = [index for index, sampling in enumerate(samplings) if sampling.top_k or sampling.top_p < 1]
    if truncated:
        indices = upload(truncated, torch.int64, device)
        last_kept = _top_k_top_p_thresholds(probabilities[indices], [samplings[index] for index in truncated])
        thresholds[indices] = thresholds[indices].maximum(last_kept)
    return thresholds


def _top_k_top_p_thresholds(probabilities: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """The probability of the last token that is inside top-k, and inside top-p of what top-k leaves."""
    vocab_size = probabilities.shape[1]
    device = probabilities.device
    top_k = _column([min(sampling.top_k, vocab_size) for sampling in samplings], torch.int64, device)
    top_p = _column([sampling.top_p for sampling in samplings], torch.float64, device)

    # A few candidates usually reach top-p. Finding out would cost a GPU a synchronisation, so a GPU sorts them all.
    may_retry = device.type == "cpu"
    without_top_k = _FIRST_CANDIDATES if may_retry else vocab_size
    count = max(sampling.top_k or without_top_k for sampling in samplings)
    while True:
        candidates = probabilities.topk(min(count, vocab_size)).values
        cumulative = candidates.cumsum(-1, dtype=torch.float64)
        top_k_mass = cumulative.gather(1, (top_k - 1).clamp(min=0))
        kept_mass = top_p * torch.where(top_k > 0, top_k_mass, 1.0)
        if not may_retry or count >= vocab_size or (cumulative[:, -1:] >= kept_mass).all():
            break
        count *= _CANDIDATE_GROWTH
    last_kept = torch.searchsorted(cumulative, kept_mass).clamp_(max=candidates.shape[1] - 1)
    return candidates.gather(1, last_kept)


def _column(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    return upload(values, dtype, device)[:, None]
