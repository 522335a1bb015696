"""The threads on which an encoder's batches run.

On a CPU, a small batch for each core is faster than a large one that all cores share. Its activations stay in the
core's cache, and no thread waits for another after each product, which is costly whenever the router takes a core.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from shard.engine.sequence import SequenceState
from shard.pooling.answers import Vectors

Reader = Callable[[Sequence[SequenceState]], Vectors]
"""From a batch of inputs to their vectors. It serves one thread, and uses as many cores as torch had there."""

_MOST_LANES = 8  # more would wait for Python's lock


class Lanes:
    def __init__(self, make_reader: Callable[[], Reader], threads: int, batch_tokens: int) -> None:
        self.count = min(threads, _MOST_LANES)
        self.batch_tokens = batch_tokens
        self.read_with_all_cores = make_reader()  # on the calling thread
        self._own = threading.local()
        self._pool = ThreadPoolExecutor(self.count, "lane")
        if self.count > 1:
            self._start(make_reader, threads)

    def launch(self, batch: Sequence[SequenceState]) -> Future[Vectors]:
        return self._pool.submit(self._read, batch)

    def _start(self, make_reader: Callable[[], Reader], threads: int) -> None:
        everyone = threading.Barrier(self.count)  # so that each thread takes one of these tasks

        def prepare(lane: int) -> None:
            everyone.wait()
            torch.get_num_threads()  # a thread's first use of torch would undo the next line
            torch.set_num_threads((threads + lane) // self.count)
            self._own.reader = make_reader()

        list(self._pool.map(prepare, range(self.count)))
        torch.set_num_threads(threads)  # what threads that start later get

    @torch.inference_mode()
    def _read(self, batch: Sequence[SequenceState]) -> Vectors:
        reader: Reader = self._own.reader
        return reader(batch)
