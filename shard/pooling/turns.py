"""Which waiting inputs an encoder reads next."""

import heapq
from itertools import count

from shard.engine.sequence import SequenceState


class Turns:
    """Calls share the tokens evenly, so that a query does not wait behind thousands of another call's texts.

    Each call has a place on a common line of tokens, which moves on by what it is given. The hindmost goes next. A new
    call starts one input ahead of the last that went, so that a stream of new calls cannot hold the others still.
    Each priority has a line of its own, which moves only while no more urgent input waits.
    """

    def __init__(self) -> None:
        self._waiting: set[SequenceState] = set()  # the heaps also hold those that were removed
        # For each call, a heap of a length, an arrival and an input. Neighbours of one length share more work.
        self._calls: dict[int, list[tuple[int, int, SequenceState]]] = {}
        self._line: list[tuple[int, int, int, int]] = []  # a heap of a priority, a place, an arrival and a call
        self._now: dict[int, int] = {}  # for each priority in the heap, the place of its call that went last
        self._arrivals = count()

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, sequence: SequenceState) -> None:
        arrival = next(self._arrivals)
        if sequence.call not in self._calls:
            self._calls[sequence.call] = []
            place = self._now.get(sequence.priority, 0) + len(sequence.tokens)
            heapq.heappush(self._line, (sequence.priority, place, arrival, sequence.call))
        heapq.heappush(self._calls[sequence.call], (len(sequence.tokens), arrival, sequence))
        self._waiting.add(sequence)

    def remove(self, sequence: SequenceState) -> None:
        self._waiting.discard(sequence)
        if not self._waiting:
            self._calls.clear()
            self._line.clear()
            self._now.clear()

    def peek(self) -> SequenceState | None:
        while self._line:
            priority, _, _, call = self._line[0]
            inputs = self._calls[call]
            while inputs and inputs[0][2] not in self._waiting:
                heapq.heappop(inputs)
            if inputs:
                return inputs[0][2]
            heapq.heappop(self._line)
            del self._calls[call]
            if not self._line or self._line[0][0] != priority:
                self._now.pop(priority, None)
        return None

    def take(self, most_tokens: int, most_inputs: int) -> list[SequenceState]:
        """The first is taken however long it is."""
        taken: list[SequenceState] = []
        tokens = 0
        while len(taken) < most_inputs and (sequence := self.peek()):
            length = len(sequence.tokens)
            if taken and tokens + length > most_tokens:
                break
            priority, place, _, call = self._line[0]
            self._now[priority] = place
            heapq.heapreplace(self._line, (priority, place + length, next(self._arrivals), call))
            self.remove(sequence)
            taken.append(sequence)
            tokens += length
        return taken
