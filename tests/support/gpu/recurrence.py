"""Checks of Gated DeltaNet against its definition. They serve torch, Triton's interpreter and real GPUs."""

from dataclasses import replace

import torch

from shard_kernels.page_table import PageTable, Spans
from shard_kernels.recurrent.trial import random_delta_net
from tests.support.kernels import assert_close, reference_and_random

SIZES = {"uneven": (2, 4, 12, 20, 4), "like Qwen3.5": (1, 2, 128, 128, 4), "two taps": (1, 1, 16, 16, 2)}
_SLOTS = [3, 0, 4, 1]
_SCRATCH_SLOT = 2


def check(backend, sizes, long=150, decay_factor=1.0):
    """Every slot starts with another request's NaN, and the last step is padded as a graph's is."""
    reference, random = reference_and_random(backend)
    spec = random_delta_net(*SIZES[sizes], torch.Generator().manual_seed(0))
    spec = replace(spec, decay_rates=spec.decay_rates * decay_factor)
    table = PageTable(6, 2 * long + 20, backend.settings.page_size, backend.settings.device)
    op, definition = backend.delta_net(spec), reference.delta_net(spec)
    for each in (op, definition):
        each.allocate(5)
        each.states.fill_(torch.nan)

    starts = torch.zeros(6, dtype=torch.int64)
    for lengths in ([long, 1, 2, long * 7 // 8], [3, long // 2, 1, 4], [1] * 6):
        count = len(lengths)
        slots = [*_SLOTS, _SCRATCH_SLOT, _SCRATCH_SLOT][:count]
        spans = Spans(table, range(count), starts[:count].tolist(), lengths, state_slots=slots)
        starts[:count] += torch.tensor(lengths)
        qkv = random(sum(lengths), spec.channels)
        gates = random(sum(lengths), spec.value_width + 2 * spec.value_heads)
        if decay_factor > 1:  # tokens that wipe the memory stand among those that hardly touch it
            gates[:, -spec.value_heads :] = 10 * gates[:, -spec.value_heads :] - 15
        expected = definition(qkv.float(), gates.float(), reference.begin(spans))
        assert_close(op(qkv, gates, backend.begin(spans)), expected)
        assert_close(op.states[_SLOTS], definition.states[_SLOTS])
