"""How attention is cut into pieces for a GPU. The interpreter shows that their results are right."""

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shard_kernels.page_table import PageTable, Spans
from shard_kernels.triton.work_list import SMALL_TILE, WorkList

LARGE_TILE = 128
TABLE = PageTable(1, 1, 16, torch.device("cpu"))


def spans_of(starts, lengths):
    return Spans(TABLE, range(len(starts)), starts, lengths)


def keys_in_each(pieces):
    return pieces[:, 6] - pieces[:, 5]


@given(
    spans=st.lists(st.tuples(st.integers(0, 700), st.integers(1, 40)), min_size=1, max_size=4),
    group=st.sampled_from([1, 3, 20]),
    window=st.sampled_from([0, 5, 300]),
)
def test_each_query_meets_each_key_that_it_sees_exactly_once(spans, group, window):
    met = [numpy.zeros((length * group, start + length), int) for start, length in spans]
    for tile_size in (SMALL_TILE, LARGE_TILE):
        pieces = WorkList(2, group, window, tile_size, is_padded=False)(spans_of(*zip(*spans, strict=True)))
        for seat, _, _, first_query, end_query, first_key, end_key, _, _ in [] if pieces is None else pieces:
            met[seat][first_query:end_query, first_key:end_key] += 1
    for (start, _), own in zip(spans, met, strict=True):
        distances = start + numpy.arange(len(own))[:, None] // group - numpy.arange(own.shape[1])
        assert (own[(distances >= 0) & (distances < (window or numpy.inf))] == 1).all()


def test_a_tile_that_sees_ahead_reaches_the_last_key_of_its_last_row():
    spans = Spans(TABLE, [0], [10], [300], last_keys=[*range(10, 110), *[209] * 100, *range(210, 310)])
    for sees_ahead, ends in ((False, [138, 266, 310]), (True, [210, 266, 310])):
        pieces = WorkList(1, 1, 0, LARGE_TILE, is_padded=False, sees_ahead=sees_ahead)(spans)
        assert [pieces[pieces[:, 3] == first, 6].max() for first in (0, 128, 256)] == ends


@given(starts=st.lists(st.integers(0, 200_000), min_size=1, max_size=200), kv_heads=st.sampled_from([1, 8, 40]))
def test_a_graphs_list_has_room_for_any_contexts(starts, kv_heads):
    work = WorkList(kv_heads, 4, 0, SMALL_TILE, is_padded=True)
    ones = [1] * len(starts)
    pieces = work(spans_of(starts, ones))
    assert pieces.shape == work(spans_of([0] * len(starts), ones)).shape
    assert keys_in_each(pieces).sum() == sum(starts) + len(starts)


@pytest.mark.parametrize(
    ("starts", "lengths", "tile_size"),
    [
        ([100_000] + [500] * 127, [1] * 128, SMALL_TILE),
        ([100_000, 0], [1, 2000], SMALL_TILE),
        ([100_000], [20], LARGE_TILE),
    ],
    ids=["a large batch", "a mixed step", "a short prompt after a long prefix"],
)
def test_no_program_walks_a_long_context_alone(starts, lengths, tile_size):
    pieces = WorkList(8, 4, 0, tile_size, is_padded=False)(spans_of(starts, lengths))
    assert keys_in_each(pieces).max() <= 100_000 / 30
