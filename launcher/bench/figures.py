"""From timings to figures, and from paired rounds to ratios."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple


class Timing(NamedTuple):
    sent: float
    arrivals: list[float]
    ended: float
    prompt_tokens: int
    output_tokens: int


class Figures(NamedTuple):
    """Of one round. The rates are over its whole time, prefill included."""

    output_tokens_per_second: float
    input_tokens_per_second: float
    ttft_ms_p50: float
    ttft_ms_p99: float
    itl_ms_p50: float | None
    itl_ms_p99: float | None

    @classmethod
    def of(cls, timings: Sequence[Timing]) -> "Figures":
        seconds = max(each.ended for each in timings) - min(each.sent for each in timings)
        first = sorted(1000 * (each.arrivals[0] - each.sent) for each in timings)
        gaps = sorted(1000 * (later - earlier) for each in timings for earlier, later in pairwise(each.arrivals))
        return cls(
            sum(each.output_tokens for each in timings) / seconds,
            sum(each.prompt_tokens for each in timings) / seconds,
            median(first),
            first[len(first) * 99 // 100],
            median(gaps) if gaps else None,
            gaps[len(gaps) * 99 // 100] if gaps else None,
        )


def medians(rounds: Sequence[Figures]) -> dict[str, float | None]:
    columns = zip(Figures._fields, zip(*rounds, strict=True), strict=True)
    return {name: None if None in values else median(values) for name, values in columns}


def ratios(ours: Sequence[Figures], theirs: Sequence[Figures]) -> dict[str, float]:
    """Throughput, pair by pair: the two runs of a pair saw nearly the same machine."""
    each = [a.output_tokens_per_second / b.output_tokens_per_second for a, b in zip(ours, theirs, strict=True)]
    return {"median": median(each), "min": min(each), "max": max(each)}
