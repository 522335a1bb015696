"""Limits the image tiles that the vision tower encodes in one step, since every running stream waits for them."""

from shard.engine.chunk import Chunk

_STEPS_OF_REST = 2  # after one that encoded tiles, if text waits. Such a step is far shorter, so an image loses little.


class TileBudget:
    def __init__(self, max_tiles: int) -> None:
        self._max_tiles = max_tiles
        self._tiles_spent = 0
        self._steps_since_tiles = _STEPS_OF_REST
        self.is_resting = False  # then this step encodes nothing
        # Both hold the keys of crops. The tower keeps the embeddings of the last step's crops, so those cost nothing.
        self._last_step: set[bytes] = set()
        self._this_step: set[bytes] = set()

    @property
    def encodes(self) -> bool:
        """Whether this step has any tile to encode."""
        return self._tiles_spent > 0

    def begin_step(self, *, text_waits: bool) -> None:
        self._steps_since_tiles = 0 if self._tiles_spent else self._steps_since_tiles + 1
        self.is_resting = text_waits and self._steps_since_tiles < _STEPS_OF_REST
        self._last_step = self._this_step
        self._this_step = set()
        self._tiles_spent = 0

    def take(self, chunk: Chunk) -> int:
        """Pays for a chunk's crops, and returns how many of its tokens come before the first that has to wait.

        A crop is encoded whole, so the last one that is paid for may overdraw the budget.
        """
        for crop, positions in chunk.crops():
            is_encoded = crop.key in self._last_step or crop.key in self._this_step
            if not is_encoded:
                if self.is_resting or self._tiles_spent >= self._max_tiles:
                    return positions.start - chunk.start
                self._tiles_spent += crop.tiles
            self._this_step.add(crop.key)
        return chunk.length
