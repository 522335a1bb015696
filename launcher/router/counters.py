"""Counters and histograms in memory that the supervisor keeps, so that they go on from one router to the next.

Every router runs the same code, and so lays them out alike. They take no lock, since only the event loop writes them.
"""

import mmap
import os
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

_FILE_BYTES = 1 << 14
_BUCKETS_SECONDS = (0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)


class Cell:
    def __init__(self, memory: "memoryview[float]") -> None:
        self._memory = memory

    @property
    def value(self) -> float:
        return self._memory[0]

    def add(self, amount: float = 1) -> None:
        self._memory[0] += amount


class Histogram:
    def __init__(self, memory: "memoryview[float]") -> None:
        self._memory = memory  # the count of each bucket, then that of all greater values, then the sum

    def observe(self, seconds: float) -> None:
        self._memory[bisect_left(_BUCKETS_SECONDS, seconds)] += 1
        self._memory[-1] += seconds

    def family(self, name: str, meaning: str) -> Metric:
        *counts, total = self._memory
        bounds = [*map(floatToGoString, _BUCKETS_SECONDS), "+Inf"]
        return HistogramMetricFamily(name, meaning, list(zip(bounds, accumulate(counts), strict=True)), total)


class LastingCounters(Collector):
    def __init__(self, path: str) -> None:
        """With no path, they last only as long as this process."""
        if path:
            with open(path, "r+b") as file:
                os.ftruncate(file.fileno(), _FILE_BYTES)
                mapped = mmap.mmap(file.fileno(), _FILE_BYTES)
        else:
            mapped = mmap.mmap(-1, _FILE_BYTES)
        self._free = memoryview(mapped).cast("d")
        self._families: list[Callable[[], Metric]] = []

    def cell(self) -> Cell:
        """A number that is no metric."""
        return Cell(self._take(1))

    def counter(self, name: str, meaning: str) -> Cell:
        cell = self.cell()
        self._families.append(lambda: CounterMetricFamily(name, meaning, cell.value))
        return cell

    def counters(self, name: str, meaning: str, label: str, values: Sequence[str]) -> dict[str, Cell]:
        """Each is shown from zero, or the first of each would not show as an increase."""
        cells = {value: self.cell() for value in values}

        def family() -> Metric:
            counters = CounterMetricFamily(name, meaning, labels=[label])
            for value, cell in cells.items():
                counters.add_metric([str(value)], cell.value)
            return counters

        self._families.append(family)
        return cells

    def histogram(self, name: str, meaning: str) -> Histogram:
        histogram = Histogram(self._take(len(_BUCKETS_SECONDS) + 2))
        self._families.append(lambda: histogram.family(name, meaning))
        return histogram

    def collect(self) -> Iterator[Metric]:
        for family in self._families:
            yield family()

    def _take(self, count: int) -> "memoryview[float]":
        taken = self._free[:count]
        self._free = self._free[count:]
        return taken
