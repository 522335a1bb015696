"""Limits the prompt tokens of a step by what they have been measured to cost, since every stream waits for the step."""

import time
from collections import deque
from collections.abc import Callable, Sequence

from shard.engine.chunk import Chunk
from shard.engine.sequence import SequenceState

_STEP_SECONDS = 0.5
# If no stream had begun when the prompts arrived, none is interrupted. All are served sooner by longer steps.
_STEP_SECONDS_IN_A_BURST = 1.2
_FEWEST_TOKENS = 8
_UNMEASURED_TOKENS = 16  # before anything is known
_FEWEST_MEASURED_TOKENS = 4  # a step with fewer prompt tokens counts as one that only decodes
_LEAST_SHARE_OF_PROMPTS = 0.25  # of a step's time, in case a step that only decodes has since become quicker
_FIRST_DEPTH = 512  # the positions below this cost about the same. Each further depth is twice as long.
_DECODE_SAMPLES = 3  # of which the least counts, since a busy core or a pause only ever adds time
_STEPS_BETWEEN_DECODE_SAMPLES = 32


class Pacer:
    """For each step, call `begin_step`, `limit` for each prompt in it, `launch`, and once it has run `finish`."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._token_seconds: dict[int, float] = {}  # of a prompt token, by depth, since attention grows with that
        self._decode_seconds: deque[float] = deque(maxlen=_DECODE_SAMPLES)  # of the latest steps without a prompt
        self._steps_since_decode = _STEPS_BETWEEN_DECODE_SAMPLES
        self._streams: dict[SequenceState, int] = {}  # for each, the latest arrival that there was when it began

        # Of the current step:
        self._target = _STEP_SECONDS
        self._chunks: Sequence[Chunk] = ()
        self._launched_at = 0.0

    def begin_step(self, running: Sequence[SequenceState], latest: int) -> None:
        """`latest` is the arrival of the youngest sequence, whether it runs or waits."""
        streams = [each for each in running if each.generated_count and each.uncached <= 1]
        self._streams = {each: self._streams.get(each, latest) for each in streams}
        is_burst = all(began_after >= latest for began_after in self._streams.values())
        self._target = _STEP_SECONDS_IN_A_BURST if is_burst else _STEP_SECONDS

    def limit(self, position: int, wanted: int) -> int:
        """How many of the wanted tokens of a prompt, from this position on, the step has time for."""
        if not self._streams:
            return wanted
        if not self._token_seconds:
            return min(wanted, _UNMEASURED_TOKENS)
        decode_seconds = min(self._decode_seconds, default=0.0)
        seconds = max(self._target - decode_seconds, decode_seconds)  # so prompts get at least half of the time
        token_seconds = self._estimate(_depth(position))
        if wanted * token_seconds <= seconds:
            return wanted
        if self._steps_since_decode >= _STEPS_BETWEEN_DECODE_SAMPLES:
            return min(wanted, 1)  # this step shows what part of the time no limit can save
        return min(wanted, max(_FEWEST_TOKENS, int(seconds / token_seconds)))

    def launch(self, chunks: Sequence[Chunk]) -> None:
        self._chunks = chunks
        self._launched_at = self._clock()

    def finish(self, *, has_encoded: bool) -> None:
        """The time of a step that has encoded an image says nothing about its tokens."""
        seconds = self._clock() - self._launched_at
        if not has_encoded:
            self._record(seconds, [chunk for chunk in self._chunks if chunk.length > 1])
        # An idle shard must not hold on to sequences that have ended.
        self._chunks = ()
        self._streams = {each: latest for each, latest in self._streams.items() if not each.finish_reason}

    def _record(self, seconds: float, prompts: Sequence[Chunk]) -> None:
        tokens = sum(chunk.length for chunk in prompts)
        if tokens >= _FEWEST_MEASURED_TOKENS:
            mean_position = sum(chunk.start * chunk.length for chunk in prompts) // tokens
            decode_seconds = min(self._decode_seconds, default=0.0) if self._streams else 0.0
            prompt_seconds = max(seconds - decode_seconds, seconds * _LEAST_SHARE_OF_PROMPTS)
            self._token_seconds[_depth(mean_position)] = prompt_seconds / tokens
            self._steps_since_decode += 1
        elif self._streams:
            if self._steps_since_decode >= _STEPS_BETWEEN_DECODE_SAMPLES:
                self._decode_seconds.clear()
            self._decode_seconds.append(seconds)
            self._steps_since_decode = 0

    def _estimate(self, depth: int) -> float:
        """At worst, a token costs twice as much as at the depth before."""
        known = max((each for each in self._token_seconds if each <= depth), default=min(self._token_seconds))
        return self._token_seconds[known] * (1 << max(0, depth - known))


def _depth(position: int) -> int:
    return (position // _FIRST_DEPTH).bit_length()
