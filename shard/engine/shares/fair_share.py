"""Which sequence gets the next place in the batch, and which gives one up.

Places are shared among calls, so that one call with many choices cannot shut the others out. Among calls that hold
equally many, the order of arrival decides. So where every call has one choice, that order is all that counts.
"""

from collections import Counter
from collections.abc import Sequence

from shard.engine.sequence import SequenceState


class FairShare:
    """Its methods take sequences in order of arrival."""

    def __init__(self) -> None:
        self._places: Counter[int] = Counter()  # by call, for those that hold any

    def note_running(self, sequence: SequenceState) -> None:
        self._places[sequence.call] += 1

    def note_stopped(self, sequence: SequenceState) -> None:
        self._places[sequence.call] -= 1
        if not self._places[sequence.call]:
            del self._places[sequence.call]

    def next_to_run(self, waiting: Sequence[SequenceState]) -> SequenceState:
        """The oldest sequence of the calls that hold the fewest places."""
        best = waiting[0]
        for sequence in waiting:
            if sequence.call not in self._places:
                return sequence
            if self._places[sequence.call] < self._places[best.call]:
                best = sequence
        return best

    def next_to_stop(self, running: Sequence[SequenceState]) -> SequenceState:
        """The youngest sequence of the calls that hold the most places."""
        return max(reversed(running), key=lambda sequence: self._places[sequence.call])

    def is_owed_a_place(self, sequence: SequenceState) -> bool:
        """Whether another call could give it one, and still hold as many as its own call then does."""
        return max(self._places.values(), default=0) >= self._places[sequence.call] + 2
