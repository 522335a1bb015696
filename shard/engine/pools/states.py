"""The slots of the recurrent layers: one for each running sequence, and snapshots in those that are left.

A state sums up all tokens so far, so a prefix can be reused only at the very length at which a snapshot was taken.
"""

from dataclasses import dataclass

from shard.engine.pools.hashes import PageHashes
from shard.engine.pools.pages import PagePool
from shard.engine.sequence import SequenceState

_SNAPSHOTS_PER_SEQUENCE = 2  # the end of its prompt, and the latest of its answer


@dataclass(slots=True)
class _State:
    hashes: PageHashes
    slot: int
    landmarks: list[int]  # the lengths still ahead, in tokens and in order, at which a chunk is to end for a snapshot
    saved: int  # the length at which it was last saved or restored
    latest: bytes | None = None  # its snapshot that is at no landmark, which the next one replaces


class StateSlots:
    """To the pool a slot is a page. A snapshot is an idle one, under the hash of the last page that it covers."""

    def __init__(self, count: int, page_size: int, max_snapshots: int, interval: int = 0) -> None:
        """Apart from its landmarks, a sequence is saved at multiples of `interval`, which is at least a page."""
        self.pool = PagePool(count, max_idle=max_snapshots)
        self._page_size = page_size
        self._takes_snapshots = max_snapshots > 0
        self._max_snapshots = max_snapshots
        self._interval = max(1, interval // page_size) * page_size
        self._states: dict[SequenceState, _State] = {}
        self._copies: list[int] = []
        self._due: dict[bytes, int] = {}  # the snapshots that the step being scheduled leads to, each with its pages

    def slot_of(self, sequence: SequenceState) -> int:
        return self._states[sequence].slot

    def longest_hit(self, hashes: PageHashes, pages: int) -> int:
        """The longest prefix, of up to so many pages, that has a snapshot."""
        while pages and self.pool.find(hashes[pages - 1]) is None:
            pages -= 1
        return pages

    def is_due(self, hashes: PageHashes, pages: int) -> bool:
        """Whether a prefix of up to so many pages will have a snapshot in the next step."""
        return any(length <= pages and hashes[length - 1] == due for due, length in self._due.items())

    def admit(self, sequence: SequenceState, hashes: PageHashes, hit: int, fork: int, prompt_end: int) -> None:
        """All three lengths are in pages. At `fork`, the sequence leaves the pages that others have cached."""
        snapshot = self._keep(hashes[hit - 1]) if hit else None
        slot = self.pool.allocate()  # if nothing else is available, this is the snapshot itself
        if snapshot is not None and snapshot != slot:
            self._copies += (snapshot, slot)

        start = hit * self._page_size
        landmarks = {prompt_end * self._page_size}
        if (fork - hit) * self._page_size >= self._interval:  # a shorter way is not worth one more step
            landmarks.add(fork * self._page_size)
        ahead = sorted(each for each in landmarks if each > start and self._takes_snapshots)
        self._states[sequence] = _State(hashes, slot, ahead, saved=start)
        if self._takes_snapshots:  # the running sequences' own must not push out one that they all began from
            own = _SNAPSHOTS_PER_SEQUENCE * (len(self._states) - 1)
            self.pool.max_idle = max(self.pool.max_idle, self._max_snapshots + own)

    def end_chunk(self, sequence: SequenceState, end: int) -> int:
        """Where a chunk has to end that could go on to that position."""
        state = self._states[sequence]
        if not state.landmarks or end < state.landmarks[0]:
            return end
        pages = state.landmarks[0] // self._page_size
        self._due[state.hashes[pages - 1]] = pages
        return state.landmarks[0]

    def catch_up(self) -> None:
        """Saves the states that the last step left at a landmark, or at a multiple of the interval."""
        self._due.clear()
        for sequence, state in self._states.items():
            is_at_landmark = sequence.cached in state.landmarks
            while state.landmarks and state.landmarks[0] <= sequence.cached:
                del state.landmarks[0]
            is_worth_saving = is_at_landmark or sequence.cached % self._interval == 0
            if is_worth_saving and self._takes_snapshots and sequence.cached > state.saved:
                self._save(state, sequence.cached, is_at_landmark=is_at_landmark)

    def release(self, sequence: SequenceState) -> None:
        """A state that stands at the end of a page becomes a snapshot where it is."""
        state = self._states.pop(sequence)
        pages, rest = divmod(sequence.cached, self._page_size)
        if pages and not rest:
            self._discard_latest(state)
            self.pool.publish(state.slot, state.hashes[pages - 1])
        self.pool.release([state.slot])

    def take_copies(self) -> list[int]:
        """As `Batch.state_copies`."""
        copies = self._copies
        self._copies = []
        return copies

    def _save(self, state: _State, length: int, *, is_at_landmark: bool) -> None:
        state.saved = length
        name = state.hashes[length // self._page_size - 1]
        self._discard_latest(state)
        snapshot = self._keep(name) if is_at_landmark else self.pool.find(name)
        if snapshot is None and self.pool.available:
            slot = self.pool.allocate()
            self._copies += (state.slot, slot)
            self.pool.publish(slot, name)
            self.pool.release([slot])
            state.latest = None if is_at_landmark else name

    def _keep(self, name: bytes) -> int | None:
        """Finds a snapshot that has proved useful, which the sequence that left it will then not replace."""
        snapshot = self.pool.find(name)
        if snapshot is not None:
            self.pool.refresh(snapshot)
            for state in self._states.values():
                if state.latest == name:
                    state.latest = None
        return snapshot

    def _discard_latest(self, state: _State) -> None:
        if state.latest:
            self.pool.discard(state.latest)
        state.latest = None
