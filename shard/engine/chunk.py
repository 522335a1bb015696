"""One sequence's part of a step: what the scheduler decides, and what a batch is built from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from shard.engine.sequence import SequenceState
from shard_proto.v1.engine_pb2 import Crop


@dataclass(slots=True)
class Chunk:
    """`length` of a sequence's tokens, from position `start` on, and after them the tokens of a draft."""

    sequence: SequenceState
    start: int
    length: int
    draft: Sequence[int] = ()  # empty unless the chunk reaches the sequence's last token

    def crops(self) -> Iterator[tuple[Crop, range]]:
        """The crops that the chunk touches, each with the positions that the two have in common."""
        for crop in self.sequence.crops:
            start = max(self.start, crop.position)
            end = min(self.start + self.length, crop.position + crop.length)
            if start < end:
                yield crop, range(start, end)

    def end_before_any_but(self, is_allowed: Callable[[Crop], bool]) -> None:
        """Ends the chunk before the first crop that is not allowed. It may then be empty."""
        for crop, positions in self.crops():
            if not is_allowed(crop):
                self.length = positions.start - self.start
                return

    def cut_crop(self) -> Crop | None:
        """The crop whose positions see each other, if the chunk ends inside one."""
        end = self.start + self.length
        for crop in self.sequence.crops:
            if crop.is_bidirectional and crop.position < end < crop.position + crop.length:
                return crop
        return None
