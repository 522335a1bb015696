"""The ranks of a model inside the test's process."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from shard import startup
from shard.parallel.group import RankGroup
from tests.support.local import Local


class Threads(RankGroup):
    """Ranks as threads, which spares each test some imports of torch. tests/system covers gloo."""

    def __init__(self, rank, barrier, parts):
        self.size = len(parts)
        self._rank = rank
        self._barrier = barrier
        self._parts = parts

    def _exchange(self, tensor):
        self._parts[self._rank] = tensor.clone()
        self._barrier.wait()
        parts = list(self._parts)
        self._barrier.wait()
        return parts

    def all_reduce(self, tensor):
        return tensor.copy_(sum(self._exchange(tensor)))

    def gather_columns(self, part, widths):
        return torch.cat(self._exchange(part), dim=1)


def local_ranks(folder, count, monkeypatch, settings=None):
    shared = threading.Barrier(count, timeout=60), [None] * count
    monkeypatch.setattr(startup, "DistributedGroup", lambda rank, *_: Threads(rank, *shared))
    settings = {"shards.tensor_parallel": count, **(settings or {})}
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda rank: Local(folder, settings, rank=rank), range(count)))
