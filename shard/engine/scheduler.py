"""Decides what each step computes: continuous batching with chunked prefill, prefix reuse, drafts and pre-emption.

Requests are served in order of arrival. When the cache runs out, the youngest gives up its share and is computed
again later. So the oldest always moves, as long as the cache holds one sequence of the longest allowed length.
"""

from collections import deque
from typing import NamedTuple

from shard.engine.cache_manager import CacheManager
from shard.engine.chunk import Chunk
from shard.engine.sequence import SequenceState
from shard.engine.tile_budget import TileBudget

_MUCH_LONGER = 4  # a prompt that is this many times as long as another leaves room for it
_STEP_COST_IN_ROWS = 5  # on a CPU, reading the weights takes about as long as computing this many rows
_DRAFT_MARGIN = 0.1  # by which the chance of a drafted token must beat the chance at which it breaks even


class Schedule(NamedTuple):
    chunks: list[Chunk]  # in order of arrival; none is empty
    preemptions: int
    reused_tokens: int  # that the sequences admitted in this step found in the prefix cache


class Scheduler:
    def __init__(
        self, cache: CacheManager, max_batch_size: int, max_step_tokens: int, max_draft: int = 0, max_tiles: int = 1
    ) -> None:
        self.cache = cache
        self._max_running = min(max_batch_size, max_step_tokens)  # so that each can have a token in every step
        self._max_step_tokens = max_step_tokens
        self._max_draft = max_draft
        self._tile_budget = TileBudget(max_tiles)
        self._tokens_left = 0  # of the step that is being scheduled
        # Every sequence is in one of these two. Running and then waiting, they are in order of arrival.
        self.running: list[SequenceState] = []
        self.waiting: deque[SequenceState] = deque()
        self._by_request: dict[int, SequenceState] = {}

    def __len__(self) -> int:
        return len(self._by_request)

    def add(self, sequence: SequenceState) -> None:
        """Queues a sequence, in place of any earlier attempt at its request."""
        self.remove(sequence.request)
        self._by_request[sequence.request] = sequence
        self.waiting.append(sequence)

    def remove(self, request: int) -> None:
        sequence = self._by_request.pop(request, None)
        if sequence is None:
            return
        if sequence in self.running:
            self.running.remove(sequence)
        else:
            self.waiting.remove(sequence)
        self._release(sequence)
        self.cache.forget(sequence)

    def clear(self) -> None:
        for request in list(self._by_request):
            self.remove(request)

    def schedule(self) -> Schedule:
        """Decides the next step. Its tokens count as cached from here on, but a drafted one only once accepted."""
        preemptions = self._grow_or_preempt()
        for sequence in self.running:
            self.cache.publish(sequence)

        self._tokens_left = self._max_step_tokens
        chunks = self._continue_running()
        admitted = [] if preemptions else self._admit_waiting()
        chunks += admitted
        self._hand_out_leftover(chunks)

        self._limit_scored_rows(chunks)
        self._limit_image_tiles(chunks)
        chunks = [chunk for chunk in chunks if chunk.length]

        for chunk in chunks:
            chunk.sequence.cached += chunk.length
        self._add_drafts(chunks)
        return Schedule(chunks, preemptions, reused_tokens=sum(chunk.start for chunk in admitted))

    def _grow_or_preempt(self) -> int:
        """Makes room in the cache for each running sequence's new token. Returns how many had to make way."""
        preemptions = 0
        grown = 0
        while grown < len(self.running):
            sequence = self.running[grown]
            if self.cache.grow(sequence, len(sequence.tokens)):
                grown += 1
            else:
                self._preempt_youngest()
                preemptions += 1
        return preemptions

    def _preempt_youngest(self) -> None:
        youngest = self.running.pop()
        self._release(youngest)
        self.waiting.appendleft(youngest)

    def _continue_running(self) -> list[Chunk]:
        """Gives every running sequence one token, so that streams keep flowing, and lets prompts share the rest."""
        chunks = [Chunk(sequence, sequence.cached, 1) for sequence in self.running]
        self._tokens_left -= len(chunks)

        prefills = [chunk for chunk in chunks if chunk.sequence.uncached > 1]
        if not prefills:
            return chunks
        shortest = min(chunk.sequence.uncached for chunk in prefills)
        if self.waiting:
            shortest = min(shortest, self.waiting[0].uncached)
        for chunk in prefills:
            # A long prompt leaves half of the step to a much shorter one, which would otherwise wait for all of it.
            is_long = chunk.sequence.uncached > max(self._tokens_left, _MUCH_LONGER * shortest)
            allowance = self._tokens_left // 2 if is_long else self._tokens_left
            self._lengthen(chunk, allowance)
        return chunks

    def _admit_waiting(self) -> list[Chunk]:
        """Admits sequences in order of arrival, until the step, the batch or the cache is full."""
        chunks = []
        while self.waiting and self._tokens_left and len(self.running) < self._max_running:
            sequence = self.waiting[0]
            # Only a computed token has logits. They are needed for the last token, and to score a prompt for all.
            reusable_tokens = 0 if sequence.scoring else len(sequence.tokens) - 1
            reused_tokens = self.cache.admit(sequence, reusable_tokens)
            if reused_tokens is None:
                break
            sequence.cached = reused_tokens
            self.waiting.popleft()
            self.running.append(sequence)
            chunk = Chunk(sequence, sequence.cached, 0)
            self._lengthen(chunk, self._tokens_left)
            chunks.append(chunk)
        return chunks

    def _hand_out_leftover(self, chunks: list[Chunk]) -> None:
        """Gives back to the long prompts what the shorter ones did not use."""
        for chunk in chunks:
            if chunk.length < chunk.sequence.uncached:
                self._lengthen(chunk, self._tokens_left)

    def _lengthen(self, chunk: Chunk, allowance: int) -> None:
        added = min(chunk.sequence.uncached - chunk.length, allowance)
        chunk.length += added
        self._tokens_left -= added

    def _limit_scored_rows(self, chunks: list[Chunk]) -> None:
        """Shortens the chunks that score a prompt. Memory is set aside for only two full batches of logits."""
        extra_rows_left = self._max_running
        for chunk in chunks:
            if chunk.length > 1 and chunk.sequence.scoring:
                extra_rows = min(chunk.length - 1, extra_rows_left)
                chunk.length = 1 + extra_rows
                extra_rows_left -= extra_rows

    def _limit_image_tiles(self, chunks: list[Chunk]) -> None:
        """Ends a chunk before the first crop that the step has no time to encode, which may leave it empty."""
        self._tile_budget.begin_step()
        for chunk in chunks:
            if chunk.sequence.crops:
                chunk.length = self._tile_budget.take(chunk)

    def _add_drafts(self, chunks: list[Chunk]) -> None:
        """Spends what is left of the step on guesses at the next tokens of the sequences that are decoding."""
        if not self._max_draft:
            return
        # A drafted token costs one row. An ordinary one costs a row and its share of the step's fixed cost. A draft
        # breaks even when its chance is the ratio of the two, so a larger batch needs surer drafts.
        rows = len(self.running)
        min_chance = rows / (rows + _STEP_COST_IN_ROWS) + _DRAFT_MARGIN
        for chunk in chunks:
            sequence = chunk.sequence
            if sequence.uncached or sequence.constraint or not sequence.generated_count:
                continue
            tokens_after_next = sequence.sampling.max_tokens - sequence.generated_count - 1
            limit = min(self._max_draft, self._tokens_left, tokens_after_next)
            if limit <= 0:
                continue
            draft = sequence.drafter.draft(sequence.tokens, limit, min_chance)
            if draft and self.cache.grow_if_plentiful(sequence, len(sequence.tokens) + len(draft)):
                chunk.draft = draft
                self._tokens_left -= len(draft)

    def _release(self, sequence: SequenceState) -> None:
        self.cache.release(sequence)
        sequence.cached = 0
