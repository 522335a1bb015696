"""Chooses the next token for each row of logits, with one call of the back end for the whole batch.

A token depends only on the logits, the parameters, the tokens so far, the seed and the position. The counts that the
sampler keeps follow from the tokens, so nothing is lost with a shard.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from shard.sampling.counts import TokenCounts
from shard.sampling.logprobs import QueuedLogprobs, select_logprobs
from shard.sampling.state import SamplingRow
from shard_kernels.interface import Backend
from shard_kernels.sampling.request import ROW, Biases, SamplingRequest
from shard_kernels.transfer import download, upload
from shard_proto.v1.inference_pb2 import TokenLogprobs

# Those of SplitMix64, whose n-th number can be computed without the ones before it.
_POSITION_STEP = numpy.uint64(0x9E3779B97F4A7C15)
_MIXING_ROUNDS = ((30, numpy.uint64(0xBF58476D1CE4E5B9)), (27, numpy.uint64(0x94D049BB133111EB)))


class QueuedTokens(NamedTuple):
    """A token or `NO_TOKEN` for each row. None of this shares memory with the logits."""

    on_device: Tensor
    on_host: Tensor
    logprobs: QueuedLogprobs | None = None
    logprob_rows: Sequence[int] = ()  # the rows that `logprobs` covers

    def read(self) -> tuple[list[int], dict[int, TokenLogprobs]]:
        """The tokens, and by row the log-probabilities that were asked for."""
        logprobs = self.logprobs.read() if self.logprobs else []
        return self.on_host.tolist(), dict(zip(self.logprob_rows, logprobs, strict=True))


class Sampler:
    def __init__(self, backend: Backend, seats: int, draft_rows: int = 0) -> None:
        self._backend = backend
        self._seats = seats
        self._draft_rows = draft_rows
        self._counts: TokenCounts | None = None  # made for the first request with a penalty

    def sample(self, logits: Tensor, rows: Sequence[SamplingRow]) -> QueuedTokens:
        """Queues the choice of a token for each row. Overwrites `logits`."""
        logits = logits.contiguous()
        request = self._describe(rows, logits.shape[1])
        logprob_rows = [index for index, row in enumerate(rows) if row.state.alternatives is not None]
        if not logprob_rows:
            tokens = self._backend.choose_tokens(logits, request)
            return QueuedTokens(tokens, download(tokens))

        # The reported log-probabilities are the model's own, so they are taken before penalties and temperature.
        indices = upload(logprob_rows, torch.int64, logits.device)
        model_logprobs = logits[indices].log_softmax(-1)
        tokens = self._backend.choose_tokens(logits, request)
        alternatives = [rows[index].state.alternatives or 0 for index in logprob_rows]
        logprobs = select_logprobs(model_logprobs, tokens[indices].clamp_(min=0), alternatives)
        return QueuedTokens(tokens, download(tokens), logprobs, logprob_rows)

    def _describe(self, rows: Sequence[SamplingRow], vocab_size: int) -> SamplingRequest:
        settings = numpy.frombuffer(bytearray().join([row.state.settings for row in rows]), ROW)
        if settings["temperature"].any():
            settings["noise_offset"], settings["noise_salt"] = _noise_keys(rows)

        counts = None
        if penalized := [index for index, row in enumerate(rows) if row.state.has_penalties]:
            if self._counts is None:
                self._counts = TokenCounts(self._seats, self._draft_rows, vocab_size, self._backend.settings.device)
            settings["counts_row"][penalized] = self._counts.update([rows[index] for index in penalized])
            counts = self._counts.table

        masks = None
        if allowed := {index: row.allowed for index, row in enumerate(rows) if row.allowed is not None}:
            settings["mask_row"][list(allowed)] = range(len(allowed))
            masks = _stack_masks(list(allowed.values()), vocab_size)
        return SamplingRequest(settings, counts, masks, _join_biases(rows, vocab_size))


def _noise_keys(rows: Sequence[SamplingRow]) -> NDArray[numpy.uint32]:
    """[2, row]. They are a hash and not a generator's next values, so a resumed stream draws the same ones."""
    seeds = numpy.frombuffer(b"".join([row.state.seed_key for row in rows]), numpy.uint64)
    keys = seeds + numpy.array([row.position for row in rows], numpy.uint64) * _POSITION_STEP
    for shift, factor in _MIXING_ROUNDS:
        keys = (keys ^ (keys >> shift)) * factor
    keys ^= keys >> 31
    return keys.view(numpy.uint32).reshape(-1, 2).T


def _stack_masks(masks: Sequence[bytes], vocab_size: int) -> NDArray[numpy.uint8]:
    """A token that the tokenizer does not know is not allowed."""
    width = (vocab_size + 7) // 8
    joined = bytearray().join([mask[:width].ljust(width, b"\0") for mask in masks])
    return numpy.frombuffer(joined, numpy.uint8).reshape(len(masks), width)


def _join_biases(rows: Sequence[SamplingRow], vocab_size: int) -> Biases | None:
    indices = []
    values = []
    for index, row in enumerate(rows):
        if row.state.has_biases and (biases := row.state.biases_at(row.position)):
            has_logit = biases.tokens < vocab_size
            indices.append(biases.tokens[has_logit] + index * vocab_size)
            values.append(biases.values[has_logit])
    return Biases(numpy.concatenate(indices), numpy.concatenate(values)) if indices else None
