"""Decides what each step computes: continuous batching with chunked prefill and pre-emption. No tensors here.

Requests are served in order of arrival. When the cache runs out the youngest gives up its pages and is computed
again later, so the oldest always moves, as long as the cache holds one sequence of the longest allowed length.
"""

from collections import deque
from typing import NamedTuple

from shard.engine.batch import Batch, Span
from shard.engine.pages import PagePool
from shard.engine.sequence import Sequence


class Scheduled(NamedTuple):
    batch: Batch
    sampled: list[Sequence]  # one for each wanted row
    preemptions: int


class Scheduler:
    def __init__(self, pool: PagePool, max_batch_size: int, max_step_tokens: int) -> None:
        self.pool = pool
        self._max_running, self._max_step_tokens = min(max_batch_size, max_step_tokens), max_step_tokens
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self._by_request: dict[int, Sequence] = {}

    def __len__(self) -> int:
        return len(self._by_request)

    def add(self, sequence: Sequence) -> None:
        self.remove(sequence.request)
        self._by_request[sequence.request] = sequence
        self.waiting.append(sequence)

    def remove(self, request: int) -> None:
        if (sequence := self._by_request.pop(request, None)) is not None:
            (self.running if sequence.pages else self.waiting).remove(sequence)
            self.pool.release(sequence.pages)

    def clear(self) -> None:
        for request in list(self._by_request):
            self.remove(request)

    def schedule(self) -> Scheduled:
        """Plans a step, and counts its tokens as cached. The caller appends a token to each sampled sequence."""
        preemptions = self._make_room()
        # Every running sequence gets a token, so streams keep flowing while prompts share what is left.
        budget = self._max_step_tokens - len(self.running)
        lengths = []
        for sequence in self.running:
            lengths.append(1 + min(sequence.uncached - 1, budget))
            budget -= lengths[-1] - 1
        while budget and not preemptions and (admitted := self._admit()):
            lengths.append(min(admitted.uncached, budget))
            budget -= lengths[-1]

        tokens: list[int] = []
        spans, wanted, sampled = [], [], []
        for sequence, length in zip(self.running, lengths, strict=True):
            start, end = sequence.cached, sequence.cached + length
            tokens += sequence.tokens[start:end]
            spans.append(Span(start, length, sequence.pages[: self.pool.pages_for(end)]))
            sequence.cached = end
            if not sequence.uncached:
                wanted.append(len(tokens) - 1)
                sampled.append(sequence)
        return Scheduled(Batch(tokens, spans, wanted), sampled, preemptions)

    def _make_room(self) -> int:
        before, index = len(self.running), 0
        while index < len(self.running):
            if self.pool.grow(self.running[index].pages, len(self.running[index].tokens)):
                index += 1
                continue
            youngest = self.running.pop()
            self.pool.release(youngest.pages)
            youngest.cached = 0
            self.waiting.appendleft(youngest)
        return before - len(self.running)

    def _admit(self) -> Sequence | None:
        if not self.waiting or len(self.running) >= self._max_running:
            return None
        sequence = self.waiting[0]
        # A spare page for each running sequence keeps the newcomer from being pre-empted at once.
        if self.pool.pages_for(len(sequence.tokens)) + len(self.running) > self.pool.available:
            return None
        self.pool.grow(sequence.pages, len(sequence.tokens))
        self.running.append(self.waiting.popleft())
        return sequence
