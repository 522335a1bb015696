"""The one bound on the memory of requests in flight, `server.max_request_memory`.

A third of it is for what the router holds: bodies, prompts and answers. The helpers have the rest.
"""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager

from launcher.config.schema import ServerConfig
from launcher.router.requests.errors import Limit, overloaded

_USUAL_BYTES = 6 << 30
_SHARES = 3
_COPIES = 2  # one is in the journal
_ALWAYS_ADMITTED = 32 << 10  # so that small requests are answered however many large ones there are
_ADMITTED_UP_TO = 0.75  # of the router's share; the rest is for the answers that have begun


def memory_bound(limits: ServerConfig, machine_bytes: int) -> int:
    if limits.max_request_memory != "auto":
        return limits.max_request_memory
    wanted = max(_USUAL_BYTES, _SHARES * _COPIES * limits.max_image_queue_bytes)
    return min(wanted, machine_bytes // 2)


def give_back_memory() -> None:
    """After a model has been dropped. Its tokenizer was many small pieces, whose room glibc would keep."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


class RequestMemory:
    def __init__(self, bound: int) -> None:
        self.bound = bound
        self.charged = 0
        self.in_answers = 0  # measured now and then, so that a token costs nothing here

    @property
    def share(self) -> int:
        """The router's, and also that of each of the helpers' two lanes."""
        return self.bound // _SHARES

    @property
    def used(self) -> int:
        return self.charged + self.in_answers


class Charge:
    """What one request holds of its input."""

    def __init__(self, memory: RequestMemory) -> None:
        self._memory = memory
        self._bytes = 0

    def add(self, size: int, *, may_refuse: bool = True) -> None:
        """A request that is alone always has room."""
        memory = self._memory
        size *= _COPIES
        is_small = self._bytes + size <= _COPIES * _ALWAYS_ADMITTED
        is_alone = memory.charged == self._bytes and memory.in_answers <= memory.share * (1 - _ADMITTED_UP_TO)
        fits = memory.used + size <= memory.share * _ADMITTED_UP_TO
        if may_refuse and not (fits or is_small or is_alone):
            raise overloaded(Limit.REQUEST_MEMORY, memory.bound)
        self._bytes += size
        memory.charged += size

    @contextmanager
    def for_a_while(self, size: int) -> Iterator[None]:
        """For bytes that are not journaled."""
        self.add(size // _COPIES)
        try:
            yield
        finally:
            self.add(-(size // _COPIES), may_refuse=False)

    def close(self) -> None:
        self._memory.charged -= self._bytes
        self._bytes = 0
