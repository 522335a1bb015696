"""Decides what each step computes: continuous batching with chunked prefill, prefix reuse, drafts and pre-emption.

Requests are served in order of arrival. When the cache runs out the youngest gives up its pages and is computed
again later, so the oldest always moves, as long as the cache holds one sequence of the longest allowed length.
"""

from collections import deque
from itertools import islice
from typing import NamedTuple

from shard.batch import Batch, ImageRows, Span
from shard.engine.pages import PagePool
from shard.engine.sequence import Sequence

# On a CPU, reading the weights takes about as long as computing this many rows.
_ROWS_PER_STEP_COST = 5
_MARGIN = 0.1
_MUCH_LONGER = 4


class Scheduled(NamedTuple):
    batch: Batch
    sampled: list[tuple[Sequence, list[int]]]  # with its draft; each has a wanted row, and one per drafted token
    scored: list[tuple[Sequence, range]]  # positions of prompt tokens, each with the wanted row before it
    preemptions: int
    reused_tokens: int


class Scheduler:
    def __init__(
        self, pool: PagePool, max_batch_size: int, max_step_tokens: int, max_draft: int = 0, max_tiles: int = 1
    ) -> None:
        self.pool, self._max_draft, self._max_tiles = pool, max_draft, max_tiles
        self._max_running, self._max_step_tokens = min(max_batch_size, max_step_tokens), max_step_tokens
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self._by_request: dict[int, Sequence] = {}
        self._encoded: set[bytes] = set()  # the last step's crops, which the tower still holds

    def __len__(self) -> int:
        return len(self._by_request)

    def add(self, sequence: Sequence) -> None:
        self.remove(sequence.request)
        self._by_request[sequence.request] = sequence
        self.waiting.append(sequence)

    def remove(self, request: int) -> None:
        if (sequence := self._by_request.pop(request, None)) is not None:
            (self.running if sequence.pages else self.waiting).remove(sequence)
            self._release(sequence)

    def clear(self) -> None:
        for request in list(self._by_request):
            self.remove(request)

    def schedule(self) -> Scheduled:
        """Plans a step, and counts its tokens as cached, but not its drafts. See `Sequence.extend`."""
        preemptions = self._make_room()
        for sequence in self.running:
            self._publish(sequence)
        lengths, reused = self._share_budget(admitting=not preemptions)
        budget = self._max_step_tokens - sum(lengths)

        tokens: list[int] = []
        wanted: list[int] = []
        scoring_rows: list[int] = []
        images: list[ImageRows] = []
        spans, sampled, scored = [], [], []
        scores_left = self._max_running  # memory is set aside for only so many logits
        for sequence, length in zip(self.running, lengths, strict=True):
            if sequence.scoring:
                length = min(length, 1 + scores_left)
                scores_left -= length - 1
            if sequence.crops and not (length := self._take_crops(sequence, length, len(tokens), images)):
                continue
            start, sequence.cached = sequence.cached, sequence.cached + length
            draft = [] if sequence.uncached or not sequence.generated else self._draft(sequence, budget)
            budget -= len(draft)
            tokens += sequence.tokens[start : sequence.cached] + draft
            pages = sequence.pages[: self.pool.pages_for(sequence.cached + len(draft))]
            spans.append(Span(start, length + len(draft), pages))
            if sequence.scoring and (positions := range(start + 1, min(sequence.cached + 1, sequence.prompt_length))):
                scoring_rows += range(len(tokens) - length, len(tokens) - length + len(positions))
                scored.append((sequence, positions))
            if not sequence.uncached:
                wanted += range(len(tokens) - len(draft) - 1, len(tokens))
                sampled.append((sequence, draft))
        self._encoded = {each.crop.key for each in images}
        return Scheduled(Batch(tokens, spans, wanted + scoring_rows, images), sampled, scored, preemptions, reused)

    def _take_crops(self, sequence: Sequence, length: int, row: int, images: list[ImageRows]) -> int:
        """Adds those among its next tokens, and returns how many of the tokens fit. Streams wait for each new tile."""
        start = sequence.cached
        for crop in sequence.crops:
            first, end = max(start, crop.position), min(start + length, crop.position + crop.length)
            if first >= end:
                continue
            new = {each.crop.key: each.crop.tiles for each in images if each.crop.key not in self._encoded}
            if crop.key not in self._encoded and crop.key not in new and sum(new.values()) >= self._max_tiles:
                return first - start
            images.append(ImageRows(row + first - start, first - crop.position, end - first, crop))
        return length

    def _share_budget(self, *, admitting: bool) -> tuple[list[int], int]:
        """Each running sequence's tokens in this step, and how many tokens the newly admitted found cached."""
        # Every running sequence gets a token, so streams keep flowing while prompts share what is left.
        budget, reused = self._max_step_tokens - len(self.running), 0
        prompts = [each.uncached for each in self.running if each.uncached > 1]
        shortest = min([*prompts, *(each.uncached for each in islice(self.waiting, 1))], default=0)
        lengths = []
        for sequence in self.running:
            # A long prompt leaves half of the step to a much shorter one, which would otherwise wait for all of it.
            yields = sequence.uncached > max(budget, _MUCH_LONGER * shortest)
            lengths.append(1 + min(sequence.uncached - 1, budget // 2 if yields else budget))
            budget -= lengths[-1] - 1
        while budget and admitting and (admitted := self._admit()):
            lengths.append(min(admitted.uncached, budget))
            budget, reused = budget - lengths[-1], reused + admitted.cached
        for index, sequence in enumerate(self.running):
            more = min(sequence.uncached - lengths[index], budget)
            lengths[index], budget = lengths[index] + more, budget - more
        return lengths, reused

    def _draft(self, sequence: Sequence, budget: int) -> list[int]:
        limit = min(self._max_draft, budget, sequence.sampling.max_tokens - sequence.generated - 1)
        if limit <= 0 or sequence.constraint:
            return []
        # A row must be likelier to yield a token than its share of what a token costs now, which a batch lowers.
        rows = len(self.running)
        draft = sequence.lookup.draft(sequence.tokens, limit, rows / (rows + _ROWS_PER_STEP_COST) + _MARGIN)
        has_room = self.pool.available > rows and self.pool.grow(sequence.pages, len(sequence.tokens) + len(draft))
        return draft if has_room else []

    def _make_room(self) -> int:
        before, index = len(self.running), 0
        while index < len(self.running):
            if self.pool.grow(self.running[index].pages, len(self.running[index].tokens)):
                index += 1
                continue
            self._release(youngest := self.running.pop())
            self.waiting.appendleft(youngest)
        return before - len(self.running)

    def _admit(self) -> Sequence | None:
        if not self.waiting or len(self.running) >= self._max_running:
            return None
        sequence, pool = self.waiting[0], self.pool
        # The last token is always computed, for its logits.
        reusable = 0 if sequence.scoring else (len(sequence.tokens) - 1) // pool.page_size
        keys = pool.keys(sequence.tokens, sequence.keys, reusable, sequence.crops)
        # A spare page for each running sequence keeps the newcomer from being pre-empted at once.
        if not (claimed := pool.claim(keys, len(sequence.tokens), spare=len(self.running))):
            return None
        sequence.pages, sequence.cached = claimed
        sequence.published = sequence.cached // pool.page_size
        self.running.append(self.waiting.popleft())
        return sequence

    def _publish(self, sequence: Sequence) -> None:
        if (full := sequence.cached // self.pool.page_size) > sequence.published:
            keys = list(self.pool.keys(sequence.tokens, sequence.keys, full, sequence.crops))
            for index in range(sequence.published, full):
                self.pool.publish(sequence.pages[index], keys[index])
            sequence.published = full

    def _release(self, sequence: Sequence) -> None:
        self._publish(sequence)
        self.pool.release(sequence.pages)
        sequence.cached = sequence.published = 0
