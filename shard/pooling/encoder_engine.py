"""The steps of a model that reads each input whole. A step keeps the lanes busy, and ends when one has a result."""

from concurrent.futures import FIRST_COMPLETED, Future, wait

from shard.engine.sequence import SequenceState
from shard.pooling.answers import Refusals, Vectors, add_vector
from shard.pooling.lanes import Lanes
from shard.pooling.turns import Turns
from shard_proto.v1.engine_pb2 import StepOutput

_LONGEST_IN_A_LANE = 2  # in batches; a longer input would hold its lane, and the step, for too long
_MOST_TIMES_OVERTAKEN = 8  # by each lane


class EncoderEngine:
    is_stuck = False  # every step answers something

    def __init__(self, lanes: Lanes, max_batch_size: int, refusals: Refusals) -> None:
        self.sequences: dict[int, SequenceState] = {}
        self._lanes = lanes
        self._max_batch_size = max_batch_size
        self._refusals = refusals
        self._turns = Turns()
        self._launched: dict[Future[Vectors], list[SequenceState]] = {}  # the oldest first
        self._times_overtaken = 0  # the oldest

    @property
    def is_busy(self) -> bool:
        return bool(self.sequences or self._launched)

    def add(self, sequence: SequenceState) -> None:
        self.remove(sequence.request)
        self.sequences[sequence.request] = sequence
        if not self._refusals.refuses(sequence):
            self._turns.add(sequence)

    def remove(self, request: int) -> None:
        if sequence := self.sequences.pop(request, None):
            self._turns.remove(sequence)
            self._refusals.forget(sequence)

    def clear(self) -> None:
        for request in list(self.sequences):
            self.remove(request)

    def step(self) -> StepOutput:
        output = StepOutput()
        for sequence in self._refusals.answer(output):
            self.remove(sequence.request)
        if batch := self._fill_lanes():
            self._answer(batch, self._lanes.read_with_all_cores(batch), output)
        for future in self._wait_for_a_lane():
            self._answer(self._launched.pop(future), future.result(), output)
        output.waiting = len(self._turns)
        output.running = len(self.sequences) - output.waiting
        return output

    def _fill_lanes(self) -> list[SequenceState]:
        """Returns a batch that is to have all cores: it is the only one, or too long for a lane."""
        lanes = self._lanes
        # One more than there are lanes, so that none waits for this thread.
        while len(self._launched) <= lanes.count and (first := self._turns.peek()):
            is_long = len(first.tokens) > _LONGEST_IN_A_LANE * lanes.batch_tokens
            if is_long and self._launched:
                break
            batch = self._turns.take(lanes.batch_tokens, self._max_batch_size)
            if is_long or lanes.count == 1 or not (self._launched or self._turns):
                return batch
            self._launched[lanes.launch(batch)] = batch
        return []

    def _wait_for_a_lane(self) -> set[Future[Vectors]]:
        """In the end it waits for the oldest batch alone. The other lanes' progress would hide one that hangs."""
        if not self._launched:
            return set()
        oldest = next(iter(self._launched))
        is_overdue = self._times_overtaken >= _MOST_TIMES_OVERTAKEN * self._lanes.count
        done = wait([oldest] if is_overdue else self._launched, return_when=FIRST_COMPLETED).done
        self._times_overtaken = 0 if oldest in done else self._times_overtaken + len(done)
        return done

    def _answer(self, batch: list[SequenceState], vectors: Vectors, output: StepOutput) -> None:
        for sequence, vector in zip(batch, vectors, strict=True):
            if self.sequences.get(sequence.request) is sequence:  # unless it was cancelled meanwhile
                add_vector(output, sequence, vector)
                self.remove(sequence.request)
