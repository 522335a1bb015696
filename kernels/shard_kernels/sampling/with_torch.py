"""Chooses tokens with plain PyTorch, on any device. It sorts nothing, and reads nothing back from the device."""

from collections.abc import Iterator

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from shard_kernels.sampling.request import (
    LARGEST_UNIFORM,
    NO_ROW,
    NO_TOKEN,
    NOISE_FACTORS,
    Biases,
    SamplingRequest,
    column_of,
)
from shard_kernels.transfer import upload_array

_ROWS_AT_ONCE = 32  # a draw takes up to 60 bytes for each logit
_DIGITS = ((20, 11), (10, 10), (0, 10))  # the shift and the bits of each digit of a float32 that is not negative
_MASS_SCALE = 2.0**40  # masses are whole numbers, so that their sums do not depend on the order of a device's atomics
_SIGNED_NOISE_FACTORS = numpy.array(NOISE_FACTORS, numpy.uint32).view(numpy.int32).tolist()


class _Group:
    """Some rows of a request, with their settings on the host and on the device."""

    def __init__(self, request: SamplingRequest, indices: NDArray[numpy.int64], device: torch.device) -> None:
        self.on_host = request.rows[indices]
        self.indices = upload_array(indices, device)
        self._words = upload_array(request.words[indices], device)

    def integers(self, field: str) -> Tensor:
        return self._words[:, column_of(field), None]

    def floats(self, field: str) -> Tensor:
        return self.integers(field).view(torch.float32)


def choose_tokens(logits: Tensor, request: SamplingRequest) -> Tensor:
    def groups(is_chosen: NDArray[numpy.bool_]) -> Iterator[_Group]:
        indices = numpy.flatnonzero(is_chosen)
        for start in range(0, len(indices), _ROWS_AT_ONCE):
            yield _Group(request, indices[start : start + _ROWS_AT_ONCE], logits.device)

    if request.counts is not None:
        for group in groups(request.rows["counts_row"] != NO_ROW):
            logits[group.indices] = _penalize(logits[group.indices], request.counts, group)
    if request.masks is not None:
        for group in groups(request.rows["mask_row"] != NO_ROW):
            logits[group.indices] = _mask(logits[group.indices], request.masks[group.on_host["mask_row"]])
    if request.biases is not None:
        add_biases(logits, request.biases)

    largest, tokens = logits.max(dim=1)  # a NaN counts as the largest
    for group in groups(request.rows["temperature"] > 0):
        tokens[group.indices] = _draw(largest[group.indices, None] - logits[group.indices], group)
    return tokens.where(largest.isfinite(), NO_TOKEN)


def add_biases(logits: Tensor, biases: Biases) -> None:
    device = logits.device
    logits.view(-1).index_add_(0, upload_array(biases.indices, device), upload_array(biases.values, device))


def _penalize(logits: Tensor, all_counts: Tensor, group: _Group) -> Tensor:
    counts = all_counts.index_select(0, group.integers("counts_row")[:, 0])
    factor = group.floats("repetition_penalty")
    repeated = torch.where(logits > 0, logits / factor, logits * factor)
    generated = counts >> 1
    penalties = group.floats("presence_penalty") + generated * group.floats("frequency_penalty")
    return torch.where(counts > 0, repeated - penalties.where(generated > 0, 0), logits)


def _mask(logits: Tensor, masks: NDArray[numpy.uint8]) -> Tensor:
    shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
    allowed = (upload_array(masks, logits.device)[:, :, None] >> shifts) & 1
    return logits.masked_fill_(allowed.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)


def _draw(depths: Tensor, group: _Group) -> Tensor:
    """A token's depth is how far its logit lies below the largest."""
    if group.on_host["top_k"].any():
        top_k = group.integers("top_k").long()
        wanted = top_k.where(top_k > 0, depths.shape[1])
        _drop_the_rest(depths, torch.ones_like(depths, dtype=torch.int64), wanted)

    temperature = group.floats("temperature")
    if (group.on_host["top_p"] < 1).any():
        masses = (depths / -temperature).exp_().mul_(_MASS_SCALE).long()
        wanted = (masses.sum(dim=1, keepdim=True) * group.floats("top_p").double()).ceil_().long()
        _drop_the_rest(depths, masses, wanted.clamp_(min=1))

    scaled = depths.div_(-temperature)
    if group.on_host["min_p"].any():
        scaled.masked_fill_(scaled < group.floats("min_p").log(), -torch.inf)
    return scaled.add_(_gumbel_noise(depths.shape[1], group)).argmax(dim=1)


def _drop_the_rest(depths: Tensor, weights: Tensor, wanted: Tensor) -> None:
    """Keeps each row's tokens down to the depth at which their weights add up to `wanted`, and sinks the others.

    That depth is found digit by digit, each from a histogram of the tokens that have the digits so far. It overwrites
    `weights`.
    """
    bits = depths.view(torch.int32)  # they are in the same order as the depths
    last_kept = torch.zeros_like(wanted)
    for shift, width in _DIGITS:
        bins = 1 << width
        digits = ((bits >> shift) & (bins - 1)).long()
        histogram = weights.new_zeros(len(weights), bins).scatter_add_(1, digits, weights)
        sums = histogram.cumsum(dim=1)
        digit = torch.searchsorted(sums, wanted).clamp_(max=bins - 1)
        wanted = wanted - (sums - histogram).gather(1, digit)
        weights.masked_fill_(digits != digit, 0)
        last_kept |= digit << shift
    depths.masked_fill_(bits > last_kept.int(), torch.inf)


def _gumbel_noise(vocab_size: int, group: _Group) -> Tensor:
    """Torch computes with signed integers only, so each shift is masked."""
    first, second, third = _SIGNED_NOISE_FACTORS
    tokens = torch.arange(vocab_size, dtype=torch.int32, device=group.indices.device)
    bits = tokens * first + group.integers("noise_offset")
    bits.bitwise_xor_((bits >> 16) & 0xFFFF).mul_(second)
    bits.bitwise_xor_((bits >> 15) & 0x1FFFF).bitwise_xor_(group.integers("noise_salt")).mul_(third)
    odd_numbers = bits.bitwise_right_shift_(1).bitwise_and_(0x7FFFFFFF).bitwise_or_(1)
    negated_uniform = odd_numbers.float().mul_(-(2.0**-31)).clamp_(min=-LARGEST_UNIFORM)
    noise: Tensor = negated_uniform.log1p_().neg_().log_().neg_()
    return noise
