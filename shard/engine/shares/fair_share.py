"""Which sequence gets the next place in the batch, and which gives one up.

A more urgent sequence, which is one with a lower priority, always goes first. Within one priority, places are shared
among calls, so that one call with many choices cannot shut the others out. Among calls that hold equally many, the
order of arrival decides. So where every call has one choice and the same priority, that order is all that counts.
"""

from collections import Counter
from collections.abc import Sequence

from shard.engine.sequence import SequenceState


class FairShare:
    """Its methods take sequences in order of priority, and then of arrival."""

    def __init__(self) -> None:
        self._places: Counter[int] = Counter()  # by call, for those that hold any

    def note_running(self, sequence: SequenceState) -> None:
        self._places[sequence.call] += 1

    def note_stopped(self, sequence: SequenceState) -> None:
        self._places[sequence.call] -= 1
        if not self._places[sequence.call]:
            del self._places[sequence.call]

    def next_to_run(self, waiting: Sequence[SequenceState]) -> SequenceState:
        """Among the most urgent, the oldest sequence of the calls that hold the fewest places."""
        best = waiting[0]
        for sequence in waiting:
            if sequence.priority != best.priority:
                break
            if sequence.call not in self._places:
                return sequence
            if self._places[sequence.call] < self._places[best.call]:
                best = sequence
        return best

    def next_to_stop(self, running: Sequence[SequenceState]) -> SequenceState:
        """Among the least urgent, the youngest sequence of the calls that hold the most places."""
        return max(reversed(running), key=lambda sequence: (sequence.priority, self._places[sequence.call]))

    def is_owed_a_place(self, sequence: SequenceState, running: Sequence[SequenceState]) -> bool:
        """Whether a less urgent one runs, or an equal call could give it a place and still hold as many as its own."""
        if not running:
            return False
        if running[-1].priority != sequence.priority:
            return running[-1].priority > sequence.priority
        enough_to_give = self._places[sequence.call] + 2
        if max(self._places.values()) < enough_to_give:  # as is usual, and quicker to tell
            return False
        return self._places[self.next_to_stop(running).call] >= enough_to_give
