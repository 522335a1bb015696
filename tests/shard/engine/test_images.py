"""Images that RoPE turns by row and column, and images whose tokens see each other."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shard.engine.cache_manager import CacheManager
from shard.engine.scheduler import Scheduler
from shard.runner.followers import _from_message, _to_message
from shard.runner.runner import _last_keys
from shard_proto.v1.engine_pb2 import Crop
from tests.shard.engine.test_scheduler import PAGE, new_sequence, next_layout

# Each is some text, and then an image of so many rows and columns.
PARTS = st.lists(st.tuples(st.integers(0, 5), st.integers(1, 4), st.integers(1, 4)), min_size=1, max_size=3)


def prompt_of(parts, text_at_the_end, **kind):
    """Its crops, and the three rotary positions of each token."""
    crops = []
    rotary = []

    def add_text(length):
        first = max(map(max, rotary), default=-1) + 1
        rotary.extend((first + index,) * 3 for index in range(length))
        return first + length

    for text, rows, columns in parts:
        base = add_text(text)
        crops.append(Crop(position=len(rotary), length=rows * columns, columns=columns, key=bytes(len(crops)), **kind))
        rotary += [(base, base + row, base + column) for row in range(rows) for column in range(columns)]
    add_text(text_at_the_end)
    return crops, rotary


def batches_of(scheduler, *sequences):
    """As a follower gets them. The tokens repeat, so that there are drafts."""
    for sequence in sequences:
        scheduler.add(sequence)
    while len(scheduler):
        layout = next_layout(scheduler)
        assert layout.batch.tokens
        yield _from_message(_to_message(layout.batch, step=0))
        for chunk in layout.sampled:
            for drafted in (*chunk.draft, None):
                if not chunk.sequence.extend(1, drafted):
                    break
            if chunk.sequence.finish_reason:
                scheduler.remove(chunk.sequence.request)


@settings(max_examples=40)
@given(parts=PARTS, step_tokens=st.integers(2, 30))
def test_rotary_positions_follow_the_grids_in_chunks_drafts_and_after_a_prefix_hit(parts, step_tokens):
    crops, expected = prompt_of(parts, text_at_the_end=22)
    scheduler = Scheduler(CacheManager(100, PAGE, 400), 2, step_tokens, max_draft=3)
    for _ in range(2):
        text = new_sequence(1, [2] * 3, max_tokens=5)
        seeing = new_sequence(2, [1] * (len(expected) - 20), max_tokens=20, crops=crops)
        for batch in batches_of(scheduler, text, seeing):
            rows = [
                (seat, start + index)
                for seat, start, length in zip(batch.seats, batch.starts, batch.lengths, strict=True)
                for index in range(length)
            ]
            is_seeing = [seeing in scheduler.running and seat == seeing.seat for seat, _ in rows]
            wanted = [expected[at] if sees else (at,) * 3 for (_, at), sees in zip(rows, is_seeing, strict=True)]
            flattened = [row[axis] for axis in range(3) for row in wanted]
            assert batch.rotary_positions == (flattened if any(is_seeing) else [])


@pytest.mark.parametrize("scores", [False, True], ids=["plain", "scored"])
@settings(max_examples=25)
@given(parts=PARTS, step_tokens=st.integers(1, 20), paced_tokens=st.integers(1, 20))
def test_no_step_ends_among_tokens_that_see_each_other(scores, parts, step_tokens, paced_tokens):
    crops, rotary = prompt_of(parts, text_at_the_end=1, is_bidirectional=True, tiles=1, width=7)
    last_key = list(range(len(rotary) + 2))
    for crop in crops:
        last_key[crop.position : crop.position + crop.length] = [crop.position + crop.length - 1] * crop.length
    pacer = SimpleNamespace(
        begin_step=lambda *_: None, launch=lambda _: None, limit=lambda _, wanted: min(wanted, paced_tokens)
    )
    scheduler = Scheduler(CacheManager(100, PAGE, 400), 3, step_tokens, max_tiles=2, pacer=pacer)
    sequences = [new_sequence(request, [1] * len(rotary), 2, crops, scores) for request in range(1, 5)]
    for batch in batches_of(scheduler, *sequences):
        assert len(batch.tokens) < step_tokens + max(crop.length for crop in crops)
        spans = [range(start, start + length) for start, length in zip(batch.starts, batch.lengths, strict=True)]
        assert all(last_key[span[-1]] == span[-1] for span in spans)
        if batch.images:
            assert _last_keys(batch).tolist() == [last_key[position] for span in spans for position in span]
            assert all(image.crop in crops for image in batch.images)
