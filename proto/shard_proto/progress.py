"""The page of shared memory through which the supervisor sees a child work, even after its death.

Only the thread that does the work may advance it: a ticking side thread would prove nothing.
"""

import ctypes
import mmap
from enum import IntEnum
from typing import Self

PAGE_BYTES = mmap.PAGESIZE
IDLE_TICK = 0.2
"""Seconds between the advances of a working thread that has nothing to do, which show that it could."""


class Phase(IntEnum):
    STARTING = 0
    IMPORTING = 1
    PROBING = 2
    DOWNLOADING = 3
    CHECKING = 4
    WAITING = 5
    OPENING_DEVICE = 6
    CONNECTING = 7
    SELF_TEST = 8
    LOADING = 9
    WARMING_UP = 10
    PLACING = 11
    SERVING = 12

    @property
    def label(self) -> str:
        return self.name.lower()


class Progress(ctypes.Structure):
    work: int  # any change is progress; first, so that the page's address is the counter's
    _phase: int
    done: int  # bytes, in phases that have a size
    total: int
    busy: int  # whether it has requests
    step: int
    collectives_entered: int
    collectives_left: int
    collectives_reached: int  # by its GPU, which runs behind the launches; 0 unless it has long been waiting for that
    watched_at_ms: int  # written by the supervisor: when it last looked, on the monotonic clock

    _fields_ = (
        ("work", ctypes.c_uint64),
        ("_phase", ctypes.c_uint64),
        ("done", ctypes.c_uint64),
        ("total", ctypes.c_uint64),
        ("busy", ctypes.c_uint64),
        ("step", ctypes.c_uint64),
        ("collectives_entered", ctypes.c_uint64),
        ("collectives_left", ctypes.c_uint64),
        ("collectives_reached", ctypes.c_uint64),
        ("watched_at_ms", ctypes.c_uint64),
    )

    @classmethod
    def map(cls, descriptor: int) -> Self:
        return cls.from_buffer(mmap.mmap(descriptor, PAGE_BYTES))

    @property
    def phase(self) -> Phase:
        # A crashing child can scribble on its page, and that must not hurt the supervisor.
        return Phase(min(self._phase, Phase.SERVING))

    @property
    def fraction(self) -> float | None:
        total = self.total  # read once, since the child may change it at any time
        return min(1.0, self.done / total) if total else None

    def enter(self, phase: Phase, total: int = 0) -> None:
        self.done = 0
        self.total = total
        self._phase = phase
        self.work += 1

    def advance(self, done: int = 0) -> None:
        self.done += done
        self.work += 1
