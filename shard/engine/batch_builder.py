"""Lays the scheduled chunks out as the rows of one batch, and says which logits belong to which sequence."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shard.batch import Batch, ImageRows
from shard.engine.cache_manager import CacheManager
from shard.engine.chunk import Chunk
from shard.engine.sequence import SequenceState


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
    spans = []
    for chunk in chunks:
        tokens += chunk.sequence.tokens[chunk.start : chunk.start + chunk.length]
        tokens += chunk.draft
        spans.append(cache.span(chunk.sequence, chunk.start, chunk.length + len(chunk.draft)))

    placed = list(_with_first_rows(chunks))
    sampled, sampled_rows = _rows_to_sample(placed)
    scored, scored_rows = _rows_to_score(placed)
    batch = Batch(tokens, spans, sampled_rows + scored_rows, _image_rows(placed))
    return BatchLayout(batch, sampled, scored)


def _with_first_rows(chunks: Sequence[Chunk]) -> Iterator[tuple[Chunk, int]]:
    row = 0
    for chunk in chunks:
        yield chunk, row
        row += chunk.length + len(chunk.draft)


def _rows_to_sample(placed: Sequence[tuple[Chunk, int]]) -> tuple[list[Chunk], list[int]]:
    """A chunk yields tokens only if it reaches the end of its sequence."""
    sampled = []
    rows: list[int] = []
    for chunk, first_row in placed:
        if chunk.start + chunk.length == len(chunk.sequence.tokens):
            last_token_row = first_row + chunk.length - 1
            sampled.append(chunk)
            rows += range(last_token_row, last_token_row + 1 + len(chunk.draft))
    return sampled, rows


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
        if not chunk.sequence.crops:
            continue
        for crop, positions in chunk.crops():
            row = first_row + positions.start - chunk.start
            offset = positions.start - crop.position
            images.append(ImageRows(row, offset, len(positions), crop))
    return images
