"""Decides what each step computes: continuous batching with chunked prefill, prefix reuse, drafts and pre-emption.

`FairShare` says who runs. When the cache runs out, a sequence gives up its share and is computed again later. That is
never the first that runs, by priority and then arrival. So that one always moves, as long as the cache holds one
sequence of the longest length.
"""

import math
from bisect import bisect_right, insort
from collections.abc import Callable
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from shard.batch import most_drafted_tokens
from shard.engine.cache_manager import CacheManager
from shard.engine.chunk import Chunk
from shard.engine.sequence import SequenceState
from shard.engine.shares.fair_share import FairShare
from shard.engine.shares.pacer import Pacer
from shard.engine.shares.tile_budget import TileBudget
from shard_proto.v1.engine_pb2 import Crop

_MUCH_LONGER = 4  # a prompt that is this many times as long as another leaves room for it
_STEP_COST_IN_ROWS = 5  # on a CPU, reading the weights takes about as long as computing this many rows
_DRAFT_MARGIN = 0.1  # by which the chance of a drafted token must beat the chance at which it breaks even
_BY_TURN = attrgetter("priority", "arrival")


class Schedule(NamedTuple):
    chunks: list[Chunk]  # in the order of `running`; none is empty
    preemptions: int  # for want of cache, or for a more urgent sequence
    reused_tokens: int  # that the sequences admitted in this step found in the prefix cache


class Scheduler:
    def __init__(
        self,
        cache: CacheManager,
        max_batch_size: int,
        max_step_tokens: int,
        max_draft: int = 0,
        max_tiles: int = 1,
        pacer: Pacer | None = None,
        is_encoded: Callable[[Crop], bool] | None = None,
    ) -> None:
        """With a `pacer`, each step must be over, and `finish_step` called, before the next is scheduled.

        With `is_encoded`, no step encodes a crop. A sequence waits before each until that is true of it.
        """
        self.cache = cache
        self._pacer = pacer
        self._max_running = min(max_batch_size, max_step_tokens)  # so that each can have a token in every step
        self._max_step_tokens = max_step_tokens
        self._max_draft = max_draft if cache.can_roll_back else 0
        self._tile_budget = TileBudget(max_tiles)
        self._is_encoded = is_encoded
        self._share = FairShare()
        # Every sequence is in one of these two, each of which is in order of priority, and then of arrival.
        self.running: list[SequenceState] = []
        self.waiting: list[SequenceState] = []
        self._by_request: dict[int, SequenceState] = {}  # in order of arrival
        self._arrivals = count()
        self._was_cache_full = False  # when the last step tried to admit a sequence

        # Of the step that is being scheduled:
        self._chunks: dict[SequenceState, Chunk] = {}
        self._tokens_left = 0
        self._scored_rows_left = 0
        self._is_overdrawn = False  # by a crop that cannot be cut
        self._reused_tokens = 0

    def __len__(self) -> int:
        return len(self._by_request)

    def __contains__(self, sequence: SequenceState) -> bool:
        return self._by_request.get(sequence.request) is sequence

    def refuse_crops(self, sequence: SequenceState) -> str | None:
        """Why no step could take one of its crops that cannot be cut, if that is so."""
        if crop := self.cache.oversized_crop(sequence):
            return f"an image of {crop.length} tokens does not fit in the sliding layers' cache"
        longest = max((crop.length for crop in sequence.crops if crop.is_bidirectional), default=0)
        if sequence.scoring and longest > self._max_running:
            return (
                f"the prompt cannot be scored: this model reads an image's {longest} tokens in one step, "
                f"which has room for the log-probabilities of {self._max_running}; ask without them"
            )
        return None

    def add(self, sequence: SequenceState) -> None:
        """Queues a sequence, in place of any earlier attempt at its request."""
        self.remove(sequence.request)
        self._by_request[sequence.request] = sequence
        sequence.arrival = next(self._arrivals)
        if self.waiting and sequence.priority < self.waiting[-1].priority:
            insort(self.waiting, sequence, key=_BY_TURN)
        else:
            self.waiting.append(sequence)
        if sequence is self.waiting[0] and len(self.waiting) > 1:
            self._was_cache_full = False  # for another; this one may fit without taking anyone's place

    def remove(self, request: int) -> None:
        sequence = self._by_request.pop(request, None)
        if sequence is None:
            return
        if sequence in self.running:
            self._stop_running(sequence)
        else:
            self.waiting.remove(sequence)
        self.cache.forget(sequence)

    def schedule(self) -> Schedule:
        """Decides the next step. Its tokens count as cached from here on, but a drafted one only once accepted."""
        self.cache.catch_up()
        displaced = self._make_room_for_the_next()
        preemptions = self._grow_or_preempt()

        self._begin_step()
        prefills = [chunk for chunk in self._chunks.values() if chunk.sequence.uncached > 1 or chunk.sequence.crops]
        for chunk in prefills:
            self._pace(chunk.sequence)
        prompts = [chunk.sequence for chunk in prefills if chunk.sequence.uncached > 1]  # not the streams with images
        if prompts:
            if not preemptions:
                self._admit_waiting(more_urgent_than=prompts[0].priority)
            self._serve_much_shorter_prompts(prompts, may_admit=not preemptions)
        for chunk in prefills:
            if not preemptions:
                self._admit_waiting(more_urgent_than=chunk.sequence.priority)
            self._lengthen(chunk, self._tokens_left)
        if not preemptions:
            self._admit_waiting()
        if self._tile_budget.is_resting and not any(chunk.length for chunk in self._chunks.values()):
            self._tile_budget.is_resting = False  # the text cannot run in any case
            for chunk in self._chunks.values():
                self._lengthen(chunk, self._tokens_left)

        chunks = [chunk for chunk in map(self._chunks.get, self.running) if chunk and chunk.length]
        self._chunks = {}
        for chunk in chunks:
            chunk.sequence.cached += chunk.length
        self._add_drafts(chunks)
        if self._pacer:
            self._pacer.launch(chunks)
        return Schedule(chunks, displaced + preemptions, self._reused_tokens)

    def finish_step(self) -> None:
        if self._pacer:
            self._pacer.finish(has_encoded=self._tile_budget.encodes)

    def due_crops(self) -> list[Crop]:
        """Those that the next token of a running sequence is in."""
        return [crop for each in self.running if each.crops for crop, _ in Chunk(each, each.cached, 1).crops()]

    def keys_of_crops_to_come(self) -> set[bytes]:
        """Those of pre-empted sequences too, whose encoding is not worth throwing away."""
        sequences = self._by_request.values()
        return {crop.key for each in sequences for crop in each.crops if crop.position + crop.length > each.cached}

    def _make_room_for_the_next(self) -> int:
        """Takes a place from a call that is less urgent, or holds more than its share. Only the first is counted."""
        is_full = self._was_cache_full or len(self.running) >= self._max_running
        if not is_full or not self.waiting:
            return 0
        sequence = self._share.next_to_run(self.waiting)
        if not self._share.is_owed_a_place(sequence, self.running):
            return 0
        return int(self._preempt_one().priority > sequence.priority)

    def _grow_or_preempt(self) -> int:
        """Makes room in the cache for each running sequence's new token. Returns how many had to make way."""
        preemptions = 0
        for sequence in sorted(self.cache.short_of_room(), key=_BY_TURN):
            while sequence in self.cache and not self.cache.grow(sequence, len(sequence.tokens)):
                self._preempt_one()  # which may be this one
                preemptions += 1
        return preemptions

    def _preempt_one(self) -> SequenceState:
        sequence = self._share.next_to_stop(self.running)
        self._stop_running(sequence)
        insort(self.waiting, sequence, key=_BY_TURN)
        return sequence

    def _stop_running(self, sequence: SequenceState) -> None:
        self.running.remove(sequence)
        self._share.note_stopped(sequence)
        self.cache.release(sequence)
        sequence.cached = 0

    def _begin_step(self) -> None:
        """Gives every running sequence one token, so that streams keep flowing. Prompts share the rest."""
        self._chunks = {each: Chunk(each, each.cached, 1) for each in self.running if not each.sits_out}
        self._tokens_left = self._max_step_tokens - len(self._chunks)
        self._scored_rows_left = self._max_running  # memory is set aside for only two full batches of logits
        self._is_overdrawn = False
        self._reused_tokens = 0
        self._was_cache_full = False
        self._tile_budget.begin_step(text_waits=any(not each.crops for each in self._by_request.values()))
        if self._pacer:
            latest = next(reversed(self._by_request.values()), None)
            self._pacer.begin_step(self.running, latest.arrival if latest else 0)

    def _pace(self, prompt: SequenceState) -> None:
        """Shortens the step to what the streams can wait for, if it is spent on this prompt."""
        if self._pacer:
            self._tokens_left = self._pacer.limit(prompt.cached, self._tokens_left)

    def _serve_much_shorter_prompts(self, prompts: list[SequenceState], *, may_admit: bool) -> None:
        """Gives them up to half of the step, shortest first. They would otherwise wait for all of a long prompt."""
        priority = prompts[0].priority  # a less urgent prompt gets only what is left, however short it is
        candidates = [each for each in prompts if each.priority == priority]
        longest = max(each.uncached for each in candidates)
        if longest <= self._tokens_left:
            return
        if may_admit and self.waiting and self.waiting[0].priority == priority:
            candidates += self.waiting[: bisect_right(self.waiting, priority, key=attrgetter("priority"))]
        shorter = [each for each in candidates if _MUCH_LONGER * each.uncached < longest and not each.crops]
        kept_for_the_long = self._tokens_left // 2
        for sequence in sorted(shorter, key=attrgetter("uncached")):
            allowance = self._tokens_left - kept_for_the_long
            if allowance <= 0:
                return
            if chunk := self._chunks.get(sequence) or self._admit(sequence):
                self._lengthen(chunk, allowance)

    def _admit_waiting(self, more_urgent_than: float = math.inf) -> None:
        """Admits sequences until the step, the batch or the cache is full."""
        while self.waiting and self._tokens_left and len(self.running) < self._max_running:
            if self.waiting[0].priority >= more_urgent_than:
                return
            chunk = self._admit(self._share.next_to_run(self.waiting))
            if chunk is None:
                return
            self._lengthen(chunk, self._tokens_left)

    def _admit(self, sequence: SequenceState) -> Chunk | None:
        """Gives a waiting sequence a place and an empty chunk, if there is room."""
        if len(self.running) >= self._max_running or self._was_cache_full or sequence.sits_out:
            return None
        # Only a computed token has logits. They are needed for the last token, and to score a prompt for all.
        reusable_tokens = 0 if sequence.scoring else len(sequence.tokens) - 1
        if self.cache.is_worth_waiting(sequence, reusable_tokens):
            return None
        reused_tokens = self.cache.admit(sequence, reusable_tokens)
        if reused_tokens is None:
            self._was_cache_full = True
            return None
        sequence.cached = reused_tokens
        if sequence.reused_tokens is None:
            sequence.reused_tokens = reused_tokens
        self._reused_tokens += reused_tokens
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_BY_TURN)
        self._share.note_running(sequence)
        self._pace(sequence)
        self._chunks[sequence] = Chunk(sequence, sequence.cached, 0)
        return self._chunks[sequence]

    def _lengthen(self, chunk: Chunk, allowance: int) -> None:
        """Charges the step only for what the chunk can use, so that the rest is left for others."""
        sequence = chunk.sequence
        length_before = chunk.length
        chunk.length = min(sequence.uncached, length_before + min(allowance, self._tokens_left))
        free_rows = max(1, length_before)
        if sequence.scoring:
            chunk.length = min(chunk.length, free_rows + self._scored_rows_left)
        if sequence.crops and self._is_encoded:  # first, or others would wait for a snapshot that is minutes away
            chunk.end_before_any_but(self._is_encoded)
        chunk.length = self.cache.fit_chunk(sequence, chunk.length)
        if sequence.crops:
            self._fit_to_crops(chunk)
        if sequence.scoring:
            self._scored_rows_left = max(0, self._scored_rows_left - max(0, chunk.length - free_rows))
        self._tokens_left = max(0, self._tokens_left - (chunk.length - length_before))

    def _fit_to_crops(self, chunk: Chunk) -> None:
        """Ends a chunk before the first crop that the step has no time to encode, or no room for. It may be empty.

        A crop that cannot be cut may be longer than any step, so one that begins a chunk may overdraw the step.
        """
        allowed = chunk.length
        if crop := chunk.cut_crop():
            is_held_back = self._is_encoded is not None and not self._is_encoded(crop)
            if crop.position <= chunk.start and not self._is_overdrawn and not is_held_back:
                chunk.length = crop.position + crop.length - chunk.start
            else:
                chunk.length = max(0, crop.position - chunk.start)
        chunk.length = self._tile_budget.take(chunk)
        self._is_overdrawn |= chunk.length > allowed

    def _add_drafts(self, chunks: list[Chunk]) -> None:
        """Spends what is left of the step on guesses at the next tokens of the sequences that are decoding."""
        if not self._max_draft:
            return
        # A drafted token costs one row. An ordinary one costs a row and its share of the step's fixed cost. A draft
        # breaks even when its chance is the ratio of the two, so a larger batch needs surer drafts.
        rows = len(self.running)
        min_chance = rows / (rows + _STEP_COST_IN_ROWS) + _DRAFT_MARGIN
        self._tokens_left = min(self._tokens_left, most_drafted_tokens(self._max_draft))
        for chunk in chunks:
            sequence = chunk.sequence
            if sequence.uncached or sequence.constraint or not sequence.generated_count:
                continue
            tokens_after_next = sequence.longest - len(sequence.tokens) - 1
            limit = min(self._max_draft, self._tokens_left, tokens_after_next)
            if limit <= 0:
                continue
            draft = sequence.drafter.draft(sequence.tokens, limit, min_chance)
            if draft and self.cache.grow_if_plentiful(sequence, len(sequence.tokens) + len(draft)):
                chunk.draft = draft
                self._tokens_left -= len(draft)
