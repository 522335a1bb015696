"""Limits the image tiles that the vision tower encodes in one step, since every running stream waits for them."""

from shard.engine.chunk import Chunk


class TileBudget:
    def __init__(self, max_tiles: int) -> None:
        self._max_tiles = max_tiles
        self._tiles_spent = 0
        # Both hold the keys of crops. The tower keeps the embeddings of the last step's crops, so those cost nothing.
        self._last_step: set[bytes] = set()
        self._this_step: set[bytes] = set()

    def begin_step(self) -> None:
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
                if self._tiles_spent >= self._max_tiles:
                    return positions.start - chunk.start
                self._tiles_spent += crop.tiles
            self._this_step.add(crop.key)
        return chunk.length
