"""Decides which adapters the ranks hold. A request waits here until its own is loaded, and then keeps that in place."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter

from shard.batch import Batch
from shard.engine.sequence import SequenceState
from shard.runner.adapter_store import AdapterStore, Outcome
from shard_kernels.interface import ADAPTER_SLOTS
from shard_proto.v1.engine_pb2 import Adapter

log = logging.getLogger(__name__)

_KEPT_UNUSED = 300.0  # seconds; this is also how an adapter leaves that a reload has removed
_NO_MEMORY = "there is no memory for it; restart the server, which then sets some aside"
_FAILURES = {
    Outcome.CHANGED: "its files have changed or gone since the server checked them; restore them, or reload the server",
    Outcome.NOT_FINITE: "it has weights that are not finite; if the model runs in float16, set model.dtype to bfloat16",
    Outcome.SELF_TEST_FAILED: "the back end failed its self-test with adapters; choose another in shards.backend",
    Outcome.TOO_LARGE: _NO_MEMORY,
    Outcome.NO_ROOM: _NO_MEMORY,
}


@dataclass
class _Loaded:
    slot: int
    name: str
    users: set[SequenceState] = field(default_factory=set)


class AdapterSlots:
    """Requests of one priority get their adapters in order of arrival, so none is overtaken for ever."""

    def __init__(
        self, store: AdapterStore, run: Callable[[Batch, None], object], clock: Callable[[], float] = time.monotonic
    ) -> None:
        """`run` runs a batch on all ranks, and `store` is rank 0's."""
        self._store = store
        self._run = run
        self._clock = clock
        self.waiting: dict[SequenceState, None] = {}
        self._loaded: dict[bytes, _Loaded] = {}  # by digest
        self._unused_since: dict[bytes, float] = {}  # the longest unused first
        self._lacks_room: SequenceState | None = None  # until one of the loaded adapters is unused

    def add(self, sequence: SequenceState) -> None:
        last = next(reversed(self.waiting), sequence)
        self.waiting[sequence] = None
        if sequence.priority < last.priority:
            self.waiting = dict.fromkeys(sorted(self.waiting, key=attrgetter("priority")))

    def remove(self, sequence: SequenceState) -> None:
        self.waiting.pop(sequence, None)
        digest = sequence.sampling.adapter.digest
        loaded = self._loaded.get(digest)
        if loaded and sequence in loaded.users:
            loaded.users.remove(sequence)
            if not loaded.users:
                self._unused_since[digest] = self._clock()

    def take_settled(self) -> list[tuple[SequenceState, str]]:
        """The sequences that wait no longer, each with any reason why it fails.

        It loads at most one adapter, so that the running streams get a step between two.
        """
        settled: list[tuple[SequenceState, str]] = []
        may_load = True
        for sequence in self.waiting:
            adapter = sequence.sampling.adapter
            if adapter.digest not in self._loaded:
                if not may_load or (sequence is self._lacks_room and not self._unused_since):
                    break
                may_load = False
                outcome = self._load(adapter)
                if outcome == Outcome.NO_ROOM and self._loaded:
                    self._lacks_room = sequence
                    break
                if outcome != Outcome.LOADED:
                    settled.append((sequence, f"the adapter {adapter.name} cannot be loaded: {_FAILURES[outcome]}"))
                    continue
            loaded = self._loaded[adapter.digest]
            loaded.users.add(sequence)
            self._unused_since.pop(adapter.digest, None)
            sequence.adapter_slot = loaded.slot
            settled.append((sequence, ""))
        for sequence, _ in settled:
            del self.waiting[sequence]
        return settled

    def release_long_unused(self) -> None:
        while self._unused_since and next(iter(self._unused_since.values())) + _KEPT_UNUSED <= self._clock():
            self._release_longest_unused()

    def _load(self, adapter: Adapter) -> Outcome:
        """Makes room by releasing unused adapters."""
        while True:
            taken = {loaded.slot for loaded in self._loaded.values()}
            slot = next((slot for slot in range(1, ADAPTER_SLOTS + 1) if slot not in taken), None)
            if slot is not None:
                self._run(Batch.changing_adapter(slot, adapter), None)
                if self._store.outcome == Outcome.LOADED:
                    self._loaded[adapter.digest] = _Loaded(slot, adapter.name)
                    log.info("adapter loaded", extra={"adapter": adapter.name})
                if self._store.outcome != Outcome.NO_ROOM:
                    return self._store.outcome
            if not self._unused_since:
                return Outcome.NO_ROOM
            self._release_longest_unused()

    def _release_longest_unused(self) -> None:
        digest = next(iter(self._unused_since))
        del self._unused_since[digest]
        self._lacks_room = None
        loaded = self._loaded.pop(digest)
        self._run(Batch.changing_adapter(loaded.slot, None), None)
        log.info("adapter released", extra={"adapter": loaded.name})
