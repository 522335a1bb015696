"""Gated DeltaNet where there is neither Triton nor C++: many spans at once, and a prompt in chunks of tokens."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn import functional

from shard_kernels.interface import BackendSettings, DeltaNet, RecurrentOp
from shard_kernels.packed.scheme import round_up
from shard_kernels.page_table import Integers, Spans
from shard_kernels.recurrent.definition import L2_EPS, placed

_CHUNK = 64  # tokens
_BATCH_ELEMENTS = 1 << 25  # of the states that are copied out at a time
_BATCH_TOKENS = 1024  # with padding, so that many short prompts take no more memory than the one long one of a warm-up


class ChunkedDeltaNet(RecurrentOp):
    """The host reads only the spans' lengths, so a CUDA graph can replay a step. States are as in the definition."""

    def __init__(self, spec: DeltaNet, settings: BackendSettings) -> None:
        super().__init__(placed(spec, settings.device), settings)

    def __call__(self, qkv: Tensor, gates: Tensor, metadata: Any) -> Tensor:
        spec = self.spec
        table = metadata.derive_always(_spans_by_length).long()
        z, b, a = gates.float().split_with_sizes([spec.value_width, spec.value_heads, spec.value_heads], dim=1)
        strengths = b.sigmoid()
        log_decays = -spec.decay_rates * functional.softplus(a + spec.step_biases)
        memories, histories = self.states.tensor_split([spec.memory_elements], dim=1)
        results = z.new_empty(len(qkv) + 1, spec.value_heads, spec.value_dim)  # padding goes to the last row

        for batch, padded_length in self._batches(metadata.spans):
            first_rows, lengths, starts, slots = table[:, batch]
            tokens = torch.arange(padded_length, device=table.device)
            is_padding = tokens >= lengths[:, None]
            rows = first_rows[:, None] + tokens.minimum(lengths[:, None] - 1)
            is_new = (starts == 0)[:, None]
            memory = memories.index_select(0, slots).masked_fill_(is_new, 0)
            history = histories.index_select(0, slots).masked_fill_(is_new, 0)

            mixed, history = self._convolve(history, qkv[rows], lengths)
            # A token that neither writes nor decays leaves the memory as it is.
            factors = [_by_head(each[rows].masked_fill_(is_padding[:, :, None], 0)) for each in (strengths, log_decays)]
            advance = _advance_by_one if padded_length == 1 else _advance_by_chunks
            result = advance(memory.view(-1, spec.key_dim, spec.value_dim), *self._heads(mixed), *factors)

            memories.index_copy_(0, slots, memory)
            histories.index_copy_(0, slots, history)
            by_token = torch.unflatten(result, 0, (len(slots), -1)).transpose(1, 2).flatten(0, 1)
            results.index_copy_(0, rows.masked_fill(is_padding, len(qkv)).flatten(), by_token)

        normalized = functional.rms_norm(results[:-1], [spec.value_dim], spec.norm.weight, spec.norm.eps)
        return (normalized.flatten(1) * functional.silu(z)).to(qkv.dtype)

    def _batches(self, spans: Spans) -> Iterator[tuple[slice, int]]:
        """Runs of the sorted spans whose lengths differ by less than a factor of two, and what they are padded to."""
        first = 0
        for _, group in groupby(sorted(spans.lengths.tolist()), key=lambda length: (length - 1).bit_length()):
            lengths = list(group)
            padded_length = round_up(lengths[-1], min(_CHUNK, lengths[-1]))
            most_spans = max(1, min(_BATCH_ELEMENTS // self.spec.state_elements, _BATCH_TOKENS // padded_length))
            end = first + len(lengths)
            for start in range(first, end, most_spans):
                yield slice(start, min(end, start + most_spans)), padded_length
            first = end

    def _convolve(self, history: Tensor, qkv: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Gives [span, token, channel], and the new history. It is no conv1d, which cuDNN may round to TF32."""
        spans, tokens, channels = qkv.shape
        taps = self.spec.convolution.T
        inputs = torch.cat([history.view(spans, len(taps) - 1, channels), qkv.float()], dim=1)
        mixed = inputs[:, :tokens] * taps[0]
        for tap in range(1, len(taps)):
            mixed.addcmul_(inputs[:, tap : tap + tokens], taps[tap])
        latest = lengths[:, None] + torch.arange(len(taps) - 1, device=lengths.device)
        return functional.silu(mixed), inputs.gather(1, latest[:, :, None].expand(-1, -1, channels)).flatten(1)

    def _heads(self, mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each as [span and value head, token, dimension]."""
        spec = self.spec
        addresses, values = mixed.tensor_split([spec.channels - spec.value_width], dim=2)
        addresses = torch.unflatten(addresses, 2, (-1, spec.key_dim))
        addresses = addresses * (addresses.square().sum(dim=3, keepdim=True) + L2_EPS).rsqrt()
        shared = addresses[:, :, :, None].expand(-1, -1, -1, spec.value_heads // spec.key_heads, -1)
        queries, keys = shared.flatten(2, 3).chunk(2, dim=2)
        values = torch.unflatten(values, 2, (-1, spec.value_dim))
        return _by_head(queries) * spec.key_dim**-0.5, _by_head(keys), _by_head(values)


def _spans_by_length(spans: Spans) -> Integers:
    table = numpy.array([spans.first_rows[:-1], spans.lengths, spans.starts, spans.state_slots])
    return table.take(spans.lengths.argsort(kind="stable"), axis=1)


def _by_head(x: Tensor) -> Tensor:
    """From [span, token, head, ...] to [span and head, token, ...]."""
    return x.transpose(1, 2).flatten(0, 1)


def _advance_by_one(
    memory: Tensor, queries: Tensor, keys: Tensor, values: Tensor, strengths: Tensor, log_decays: Tensor
) -> Tensor:
    memory *= log_decays.exp()[:, :, None]
    corrections = (values - keys @ memory) * strengths[:, :, None]
    memory.addcmul_(keys.mT, corrections)
    return queries @ memory


def _advance_by_chunks(memory: Tensor, *by_token: Tensor) -> Tensor:
    """The chunked delta rule. It takes what `_advance_by_one` does, for whole chunks of tokens.

    A token's correction depends on the memory at the start of its chunk, and on the corrections since. That is a
    triangular system, which is solved for all chunks at once, with that memory left as an unknown.
    """
    chunk = min(_CHUNK, by_token[0].shape[1])
    queries, keys, values, strengths, log_decays = (torch.unflatten(each, 1, (-1, chunk)) for each in by_token)
    strengths = strengths[..., None]
    since_start = log_decays.cumsum(dim=2).exp()[..., None]
    # [i, j]: what is left at token i of token j's correction. Each is a sum of its own, since the difference of two
    # running sums would lose a weak decay that follows a strong one.
    between = log_decays[..., None].expand(-1, -1, -1, chunk).tril(-1).cumsum(dim=2).exp().tril()

    system = (keys @ keys.mT * between * strengths).tril(-1)
    known = torch.cat([values, keys * since_start], dim=3) * strengths
    solved = torch.linalg.solve_triangular(system, known, upper=False, unitriangular=True)
    from_values, from_memory = solved.tensor_split([values.shape[3]], dim=3)
    scores = queries @ keys.mT * between
    decayed_queries = queries * since_start
    keys_at_the_end = keys * between[:, :, -1, :, None]

    results = []
    for index in range(queries.shape[1]):
        corrections = from_values[:, index].baddbmm(from_memory[:, index], memory, alpha=-1)
        results.append((scores[:, index] @ corrections).baddbmm_(decayed_queries[:, index], memory))
        memory *= since_start[:, index, -1:]
        memory.baddbmm_(keys_at_the_end[:, index].mT, corrections)
    return torch.cat(results, dim=1)
