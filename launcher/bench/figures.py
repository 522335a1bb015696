"""From timings to figures, and from paired rounds to ratios."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

_MS_PER_SECOND = 1000


class Timing(NamedTuple):
    """When one request was sent and answered, in seconds on one clock."""

    sent: float
    arrivals: list[float]  # There is one for each chunk that brought tokens, and at least one.
    ended: float
    prompt_tokens: int
    output_tokens: int


class Figures(NamedTuple):
    """The figures of one round. The rates are over its whole time, prefill included."""

    output_tokens_per_second: float
    input_tokens_per_second: float
    ttft_ms_p50: float
    ttft_ms_p99: float
    # These are None if every answer came in one chunk.
    itl_ms_p50: float | None
    itl_ms_p99: float | None

    @classmethod
    def of(cls, timings: Sequence[Timing]) -> "Figures":
        started = min(timing.sent for timing in timings)
        ended = max(timing.ended for timing in timings)
        seconds = ended - started
        first_token_ms = [_MS_PER_SECOND * (timing.arrivals[0] - timing.sent) for timing in timings]
        inter_token_ms = []
        for timing in timings:
            for earlier, later in pairwise(timing.arrivals):
                inter_token_ms.append(_MS_PER_SECOND * (later - earlier))
        return cls(
            output_tokens_per_second=sum(timing.output_tokens for timing in timings) / seconds,
            input_tokens_per_second=sum(timing.prompt_tokens for timing in timings) / seconds,
            ttft_ms_p50=median(first_token_ms),
            ttft_ms_p99=_p99(first_token_ms),
            itl_ms_p50=median(inter_token_ms) if inter_token_ms else None,
            itl_ms_p99=_p99(inter_token_ms) if inter_token_ms else None,
        )


def _p99(values: Sequence[float]) -> float:
    return sorted(values)[len(values) * 99 // 100]


def medians(rounds: Sequence[Figures]) -> dict[str, float | None]:
    """Gives the median of each figure, or None if some round lacks that figure."""
    by_name: dict[str, float | None] = {}
    for name in Figures._fields:
        values = [getattr(figures, name) for figures in rounds]
        by_name[name] = None if None in values else median(values)
    return by_name


def ratios(ours: Sequence[Figures], theirs: Sequence[Figures]) -> dict[str, float]:
    """Compares throughput pair by pair, because the two runs of a pair saw nearly the same machine."""
    by_pair = [
        our_round.output_tokens_per_second / their_round.output_tokens_per_second
        for our_round, their_round in zip(ours, theirs, strict=True)
    ]
    return {"median": median(by_pair), "min": min(by_pair), "max": max(by_pair)}
