"""Which waiting inputs an encoder reads next."""

import heapq
from itertools import count

from shard.engine.sequence import SequenceState


class Turns:
    """Calls share the tokens evenly, so that a query does not wait behind thousands of another call's texts.

    Each call has a place on a common line of tokens, which moves on by what it is given. The hindmost goes next. A new
    call starts one input ahead of the last that went, so that a stream of new calls cannot hold the others still.
    """

    def __init__(self) -> None:
        self._waiting: set[SequenceState] = set()  # the heaps also hold those that were removed
        # For each call, a heap of a length, an arrival and an input. Neighbours of one length share more work.
        self._calls: dict[int, list[tuple[int, int, SequenceState]]] = {}
        self._line: list[tuple[int, int, int]] = []  # a heap of a place, an arrival and a call
        self._now = 0  # the place of the call that went last
        self._arrivals = count()

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, sequence: SequenceState) -> None:
        arrival = next(self._arrivals)
        if sequence.call not in self._calls:
            self._calls[sequence.call] = []
            heapq.heappush(self._line, (self._now + len(sequence.tokens), arrival, sequence.call))
        heapq.heappush(self._calls[sequence.call], (len(sequence.tokens), arrival, sequence))
        self._waiting.add(sequence)

    def remove(self, sequence: SequenceState) -> None:
        self._waiting.discard(sequence)
        if not self._waiting:
            self._calls.clear()
            self._line.clear()

    def peek(self) -> SequenceState | None:
        while self._line:
            call = self._line[0][2]
            inputs = self._calls[call]
            while inputs and inputs[0][2] not in self._waiting:
                heapq.heappop(inputs)
            if inputs:
                return inputs[0][2]
            heapq.heappop(self._line)
            del self._calls[call]
        return None

    def take(self, most_tokens: int, most_inputs: int) -> list[SequenceState]:
        """The first is taken however long it is."""
        taken: list[SequenceState] = []
        tokens = 0
        while len(taken) < most_inputs and (sequence := self.peek()):
            length = len(sequence.tokens)
            if taken and tokens + length > most_tokens:
                break
            self._now, _, call = self._line[0]
            heapq.heapreplace(self._line, (self._now + length, next(self._arrivals), call))
            self.remove(sequence)
            taken.append(sequence)
            tokens += length
        return taken
