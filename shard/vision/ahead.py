"""Encodes crops between steps on rank 0, since on a CPU a whole tower may take minutes for one."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from shard.vision.slices import SlicedComputation
from shard.vision.whole import WholeEncoder
from shard_proto.v1.engine_pb2 import Crop

SLICE_SECONDS = 0.5


class _InFlight(NamedTuple):
    key: bytes
    computation: SlicedComputation


class EncodingAhead:
    """It holds at most one crop in flight, and one that is finished."""

    def __init__(
        self,
        encoder: WholeEncoder,
        is_in_tower: Callable[[Crop], bool],
        layer_done: Callable[[], None],
        clock: Callable[[], float],
    ) -> None:
        self._encoder = encoder
        self._is_in_tower = is_in_tower
        self._layer_done = layer_done
        self._clock = clock
        self._queue: dict[bytes, Crop] = {}  # by key, in the order in which they fell due
        self._in_flight: _InFlight | None = None
        self._finished: dict[bytes, Tensor] = {}
        self._rests_until = 0.0

    @property
    def holds_any(self) -> bool:
        return bool(self._queue or self._in_flight or self._finished)

    def is_ready(self, crop: Crop) -> bool:
        """Whether the next step could have its embeddings without running the tower."""
        return crop.key in self._finished or self._is_in_tower(crop)

    def has_work(self, due: Sequence[Crop]) -> bool:
        """`due` are the crops that running sequences have reached."""
        if any(crop.key in self._finished for crop in due):  # a step must take it before the next can replace it
            return False
        return self._in_flight is not None or not all(map(self.is_ready, due))

    def keep_only(self, keys: Collection[bytes]) -> None:
        self._finished = {key: encoded for key, encoded in self._finished.items() if key in keys}
        if self._in_flight and self._in_flight.key not in keys:
            self._in_flight.computation.abandon()
            self._in_flight = None

    def run_slice(self, due: Sequence[Crop], *, others_run: bool) -> None:
        """Runs one, if any is needed. As long as other sequences run, their steps get half of the time."""
        unready = {crop.key: crop for crop in due if not self.is_ready(crop)}
        self._queue = {key: crop for key, crop in (self._queue | unready).items() if key in unready}
        began = self._clock()
        if not self.has_work(due) or (others_run and began < self._rests_until):
            return
        self._in_flight = self._in_flight or self._begin(next(iter(self._queue.values())))
        encoded = self._in_flight.computation.run_until(lambda: self._clock() - began >= SLICE_SECONDS)
        if encoded is not None:
            self._finished = {self._in_flight.key: encoded}  # in place of any whose sequence has been pre-empted
            self._in_flight = None
        ended = self._clock()
        self._rests_until = ended + (ended - began)

    def take(self, crop: Crop) -> Tensor:
        """In a step, in place of `Encoder.encode`, which the other ranks call."""
        return self._encoder.share(self._finished.pop(crop.key))

    def _begin(self, crop: Crop) -> _InFlight:
        def compute(pause_if_due: Callable[[], None]) -> Tensor:
            def block_done() -> None:
                self._layer_done()
                pause_if_due()

            return self._encoder.encode_alone(crop, block_done)

        return _InFlight(crop.key, SlicedComputation(compute))
