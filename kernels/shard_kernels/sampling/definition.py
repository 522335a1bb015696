"""The choice of a token as its definition reads, one row at a time: what every back end must match.

A draw adds Gumbel noise to each token's logit, and takes the largest sum. A token's noise depends only on the token and
on the row's two keys. So rounding in the logits changes the token only where the two largest sums nearly tie, whereas a
walk along a running sum of probabilities would be moved by the rounding of every token before.
"""

import numpy
from numpy.typing import NDArray

from shard_kernels.sampling.request import LARGEST_UNIFORM, NO_ROW, NO_TOKEN, NOISE_FACTORS, SamplingRequest

Floats = NDArray[numpy.float64]


def choose_tokens(logits: NDArray[numpy.float32], request: SamplingRequest) -> list[int]:
    adjusted = logits.astype(numpy.float64)
    for own_logits, row in zip(adjusted, request.rows, strict=True):
        if request.counts is not None and row["counts_row"] != NO_ROW:
            own_logits[:] = _penalize(own_logits, request.counts[row["counts_row"]].cpu().numpy(), row)
        if request.masks is not None and row["mask_row"] != NO_ROW:
            allowed = numpy.unpackbits(request.masks[row["mask_row"]], count=len(own_logits), bitorder="little")
            own_logits[allowed == 0] = -numpy.inf
    if request.biases is not None:
        numpy.add.at(adjusted.reshape(-1), request.biases.indices, request.biases.values)
    return [_choose(own_logits, row) for own_logits, row in zip(adjusted, request.rows, strict=True)]


def _penalize(logits: Floats, counts: NDArray[numpy.int16], row: numpy.void) -> Floats:
    """The repetition penalty counts the prompt's tokens too. The other two count only generated ones."""
    repeated = numpy.where(logits > 0, logits / row["repetition_penalty"], logits * row["repetition_penalty"])
    generated = counts // 2
    penalties = numpy.where(generated > 0, row["presence_penalty"] + generated * row["frequency_penalty"], 0)
    return numpy.where(counts > 0, repeated - penalties, logits)


def _choose(logits: Floats, row: numpy.void) -> int:
    largest = logits.max()
    if not numpy.isfinite(largest):
        return NO_TOKEN
    if not row["temperature"]:
        return int(logits.argmax())
    scaled = (logits - largest) / row["temperature"]
    scores = scaled + gumbel_noise(len(logits), row["noise_offset"], row["noise_salt"])
    is_kept = (scaled >= _last_kept(scaled, row)) & (numpy.exp(scaled) >= row["min_p"])
    return int(numpy.where(is_kept, scores, -numpy.inf).argmax())


def _last_kept(scaled: Floats, row: numpy.void) -> float:
    """The lowest value inside top-k, and inside top-p of what top-k leaves. Equal tokens are kept together."""
    ranked = numpy.sort(scaled)[::-1]
    if 0 < row["top_k"] < len(ranked):
        ranked = ranked[ranked >= ranked[row["top_k"] - 1]]
    if row["top_p"] >= 1:
        return float(ranked[-1])
    masses = numpy.exp(ranked).cumsum()
    return float(ranked[masses.searchsorted(row["top_p"] * masses[-1])])


def gumbel_noise(vocab_size: int, offset: numpy.uint32, salt: numpy.uint32) -> Floats:
    first, second, third = numpy.array(NOISE_FACTORS, numpy.uint32)
    bits = numpy.arange(vocab_size, dtype=numpy.uint32) * first + offset
    bits = (bits ^ (bits >> 16)) * second
    bits = (bits ^ (bits >> 15) ^ salt) * third
    uniform = (((bits >> 1) | 1).astype(numpy.float32) * 2.0**-31).clip(max=LARGEST_UNIFORM)
    # The small numbers, which a float holds most exactly, give the large noise that decides a draw.
    noise: Floats = -numpy.log(-numpy.log1p(-uniform.astype(numpy.float64)))
    return noise
