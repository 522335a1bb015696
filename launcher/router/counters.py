"""Counters and histograms in memory that the supervisor keeps, so that they go on from one router to the next.

The memory is a row of blocks, and each belongs to the server, one model or one key. Every router runs the same code,
and so lays a block out alike. They take no lock, since only the event loop writes them.
"""

import hashlib
import mmap
import os
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

from prometheus_client.utils import floatToGoString

_BLOCK_BYTES = 2048
_MOST_BLOCKS = 4096  # only those in use take memory
_KEY_BYTES = 16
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

    @property
    def buckets(self) -> list[tuple[str, float]]:
        bounds = [*map(floatToGoString, _BUCKETS_SECONDS), "+Inf"]
        return list(zip(bounds, accumulate(self._memory[:-1]), strict=True))

    @property
    def count(self) -> float:
        return sum(self._memory[:-1])

    @property
    def total(self) -> float:
        return self._memory[-1]

    def observe(self, seconds: float) -> None:
        self._memory[bisect_left(_BUCKETS_SECONDS, seconds)] += 1
        self._memory[-1] += seconds


class Block:
    def __init__(self, memory: memoryview) -> None:
        self._free = memory.cast("d")

    def cell(self) -> Cell:
        return Cell(self._take(1))

    def cells(self, labels: Sequence[str]) -> dict[str, Cell]:
        return {label: self.cell() for label in labels}

    def histogram(self) -> Histogram:
        return Histogram(self._take(len(_BUCKETS_SECONDS) + 2))

    def _take(self, count: int) -> "memoryview[float]":
        assert count <= len(self._free), "the block is full"
        taken = self._free[:count]
        self._free = self._free[count:]
        return taken


class LastingCounters:
    def __init__(self, path: str) -> None:
        """With no path, they last only as long as this process."""
        size = _BLOCK_BYTES * _MOST_BLOCKS
        if path:
            with open(path, "r+b") as file:
                os.ftruncate(file.fileno(), size)
                self._memory = memoryview(mmap.mmap(file.fileno(), size))
        else:
            self._memory = memoryview(mmap.mmap(-1, size))
        self._starts: dict[bytes, int] = {}  # of the blocks in use, by the hash of each one's owner
        for start in range(0, size, _BLOCK_BYTES):
            key = bytes(self._memory[start : start + _KEY_BYTES])
            if not any(key):
                break
            self._starts[key] = start

    def block(self, owner: str) -> Block:
        """The one that earlier routers had for this owner, or else a new one."""
        key = hashlib.blake2b(owner.encode(), digest_size=_KEY_BYTES).digest()
        if key not in self._starts and len(self._starts) == _MOST_BLOCKS:
            return Block(memoryview(bytearray(_BLOCK_BYTES)))  # after thousands of names, a new one's do not last
        start = self._starts.setdefault(key, len(self._starts) * _BLOCK_BYTES)
        block = self._memory[start : start + _BLOCK_BYTES]
        block[:_KEY_BYTES] = key
        return Block(block[_KEY_BYTES:])
