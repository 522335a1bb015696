"""Lays the scheduled chunks out as the rows of one batch, and says which logits belong to which sequence."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy

from shard.batch import Batch, ImageRows
from shard.engine.cache_manager import CacheManager
from shard.engine.chunk import Chunk
from shard.engine.sequence import SequenceState
from shard_kernels.page_table import count_within


class ScoredTokens(NamedTuple):
    """Prompt tokens whose log-probabilities a step computes. Each needs the logits of the token before it."""

    sequence: SequenceState
    positions: range


class BatchLayout(NamedTuple):
    """The batch's logits are first those of `sampled` and then those of `scored`, each in order."""

    batch: Batch
    sampled: list[Chunk]  # a row of logits for each one's last token, and one for each token of its draft
    scored: list[ScoredTokens]  # a row of logits for each position


def build_batch(chunks: Sequence[Chunk], cache: CacheManager) -> BatchLayout:
    tokens: list[int] = []
    placed = []  # the chunks that may score a prompt, or have an image or an adapter, each with its first row
    sampled = []
    sampled_rows: list[int] = []
    for chunk in chunks:
        sequence = chunk.sequence
        if sequence.scores_prompt or sequence.crops or sequence.has_adapter:
            placed.append((chunk, len(tokens)))
        own_tokens = sequence.tokens
        end = chunk.start + chunk.length
        tokens += own_tokens[chunk.start : end]
        if end == len(own_tokens):  # a chunk yields tokens only if it reaches the end of its sequence
            sampled.append(chunk)
            sampled_rows.append(len(tokens) - 1)
            for drafted in chunk.draft:
                sampled_rows.append(len(tokens))
                tokens.append(drafted)

    scored, scored_rows = _rows_to_score(placed)
    starts = [chunk.start for chunk in chunks]
    lengths = [chunk.length + len(chunk.draft) for chunk in chunks]
    has_adapters = any(chunk.sequence.has_adapter for chunk, _ in placed)
    batch = Batch(
        tokens,
        seats=[chunk.sequence.seat for chunk in chunks],
        starts=starts,
        lengths=lengths,
        new_pages=cache.take_new_pages(),
        logit_rows=sampled_rows + scored_rows,
        images=_image_rows(placed),
        rotary_positions=_rotary_positions(placed, starts, lengths),
        new_window_pages=cache.take_new_window_pages(),
        state_slots=cache.state_slots(chunk.sequence for chunk in chunks),
        adapter_slots=[chunk.sequence.adapter_slot for chunk in chunks] if has_adapters else (),
        released_seats=cache.take_released_seats(),
        state_copies=cache.take_state_copies(),
    )
    return BatchLayout(batch, sampled, scored)


def _rows_to_score(placed: Sequence[tuple[Chunk, int]]) -> tuple[list[ScoredTokens], list[int]]:
    """Each row scores the token after it, except the prompt's last row, which is sampled."""
    scored = []
    rows: list[int] = []
    for chunk, first_row in placed:
        if not chunk.sequence.scoring:
            continue
        end = min(chunk.start + chunk.length + 1, chunk.sequence.prompt_length)
        if positions := range(chunk.start + 1, end):
            scored.append(ScoredTokens(chunk.sequence, positions))
            rows += range(first_row, first_row + len(positions))
    return scored, rows


def _image_rows(placed: Sequence[tuple[Chunk, int]]) -> list[ImageRows]:
    images = []
    for chunk, first_row in placed:
        for crop, positions in chunk.crops():
            row = first_row + positions.start - chunk.start
            offset = positions.start - crop.position
            images.append(ImageRows(row, offset, len(positions), crop))
    return images


def _rotary_positions(placed: Sequence[tuple[Chunk, int]], starts: list[int], lengths: list[int]) -> Sequence[int]:
    with_grids = [(chunk, first_row) for chunk, first_row in placed if chunk.sequence.grids]
    if not with_grids:
        return ()
    positions = numpy.repeat(starts, lengths) + count_within(numpy.array(lengths))
    rotary = numpy.array([positions] * 3)
    for chunk, first_row in with_grids:
        chunk.sequence.grids.place(chunk.start, rotary[:, first_row : first_row + chunk.length + len(chunk.draft)])
    flattened: list[int] = rotary.ravel().tolist()
    return flattened
