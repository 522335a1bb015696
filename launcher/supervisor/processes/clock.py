"""The time by which the supervisor sets every deadline."""

import time
from collections.abc import Callable

_LONGEST_TICK = 0.3  # a little more than the longest wait of the supervisor's loop


class Clock:
    """Counts only the time that this process was there to see.

    So a paused machine or a stopped launcher makes nobody look stalled.
    """

    def __init__(self, monotonic: Callable[[], float] = time.monotonic) -> None:
        self.now = 0.0  # stands still between ticks
        self._monotonic = monotonic
        self._ticked_at = monotonic()

    def tick(self) -> None:
        real = self._monotonic()
        self.now += min(real - self._ticked_at, _LONGEST_TICK)
        self._ticked_at = real
