"""Keeps the cache's books by sequence. In the engine, only this and its pools know what the cache is made of."""

from collections.abc import Iterable
from dataclasses import dataclass

from shard.batch import pages_for
from shard.engine.pools.hashes import PageHashes
from shard.engine.pools.pages import PagePool
from shard.engine.pools.states import StateSlots
from shard.engine.pools.windows import WindowPages
from shard.engine.sequence import SequenceState
from shard_proto.v1.engine_pb2 import Crop


@dataclass(slots=True)
class _PageTable:
    pages: list[int]  # token n is in pages[n // page size]; a rejected draft can leave unused ones at the end
    published: int  # how many of the first pages have been offered to other sequences, or came from them


class CacheManager:
    """Every token of a running sequence has a page, even in a model where only `windows` or `states` take memory."""

    def __init__(
        self,
        pages: int,
        page_size: int,
        prefix_cache_tokens: int = 0,
        *,
        windows: WindowPages | None = None,
        states: StateSlots | None = None,
        is_in_model: bool = False,
    ) -> None:
        """If the cache `is_in_model`, as `Model.keeps_own_cache` says, the books only measure its memory."""
        self.can_roll_back = not (is_in_model or states)  # whether a token may take the place of a computed one
        self.released_seats: list[int] = []  # of which a model with its own cache has yet to hear
        self._is_in_model = is_in_model
        self._page_size = page_size
        self._pool = PagePool(pages, max_idle=prefix_cache_tokens // page_size)
        self._windows = windows
        self._states = states
        self._pools = [self._pool, *(each.pool for each in (windows, states) if each)]
        # A sequence is in here from `admit` to `release`, which is as long as the scheduler has it running.
        self._tables: dict[SequenceState, _PageTable] = {}
        # The hashes of a sequence's first pages. They outlast a refusal or a pre-emption, until `forget`.
        self._hashes: dict[SequenceState, PageHashes] = {}
        self._free_seats: list[int] = []  # that have been used; there are never more seats than sequences at once
        # For each table that has grown since `take_new_pages`, how many of its pages the ranks know.
        self._grown: dict[SequenceState, int] = {}

    def __contains__(self, sequence: SequenceState) -> bool:
        return sequence in self._tables

    @property
    def usage(self) -> float:
        """The fraction that running sequences hold, of whichever is scarcest: pages, window pages or states."""
        return max(pool.usage for pool in self._pools)

    def oversized_crop(self, sequence: SequenceState) -> Crop | None:
        """One that has to be a single chunk, and that the window pages could never hold."""
        windows = self._windows
        for crop in sequence.crops:
            if windows and crop.is_bidirectional and not windows.can_hold(crop.position, crop.position + crop.length):
                return crop
        return None

    def is_worth_waiting(self, sequence: SequenceState, reusable_tokens: int) -> bool:
        """Whether the next step will have a snapshot for this sequence, as for the later choices of a call."""
        if not self._states:
            return False
        return self._states.is_due(self._hashes_of(sequence), reusable_tokens // self._page_size)

    def admit(self, sequence: SequenceState, reusable_tokens: int) -> int | None:
        """Gives a sequence a seat, and room for all of its tokens, or returns None and takes nothing.

        Up to `reusable_tokens` of its first tokens may come from the prefix cache. Returns how many do.
        """
        pool = self._pool
        if self._states and not self._states.pool.available:
            return None
        hashes = self._hashes_of(sequence)
        matching = pool.find_prefix(hashes[index] for index in range(reusable_tokens // self._page_size))
        hit = self._longest_hit(hashes, len(matching))
        prefix = matching[:hit]
        new_pages = pages_for(len(sequence.tokens), self._page_size) - hit
        if new_pages + pool.count_idle(prefix) + self._headroom > pool.available:
            return None
        if self._windows and not self._windows.has_room_for(sequence, hashes, hit):
            return None

        pool.share(prefix)
        pages = prefix + [pool.allocate() for _ in range(new_pages)]
        sequence.seat = self._free_seats.pop() if self._free_seats else len(self._tables)
        self._tables[sequence] = _PageTable(pages, published=hit)
        self._grown[sequence] = 0
        # Others are likely to take over where this one did, where it left the cached pages, or with the same prompt.
        fork = len(matching)
        prompt_end = (sequence.prompt_length - 1) // self._page_size
        if self._windows:
            self._windows.admit(sequence, hashes, hit, landmarks=(hit, fork, prompt_end))
        if self._states:
            self._states.admit(sequence, hashes, hit, fork, prompt_end)
        return hit * self._page_size

    def grow(self, sequence: SequenceState, tokens: int) -> bool:
        """Makes room for a running sequence to be that long, or returns False and takes nothing."""
        pages = self._tables[sequence].pages
        missing = pages_for(tokens, self._page_size) - len(pages)
        if missing > self._pool.available:
            return False
        if windows := self._windows:
            end = _window_end(sequence, tokens)
            if windows.missing(sequence, end) > windows.pool.available:
                return False
            windows.grow(sequence, end)
        if missing > 0:
            self._grown.setdefault(sequence, len(pages))
            pages.extend(self._pool.allocate() for _ in range(missing))
        return True

    def grow_if_plentiful(self, sequence: SequenceState, tokens: int) -> bool:
        """Like `grow`, for tokens that are not worth the risk of a pre-emption."""
        return all(pool.available > self._headroom for pool in self._pools) and self.grow(sequence, tokens)

    def fit_chunk(self, sequence: SequenceState, length: int) -> int:
        """Makes room for a running sequence's next tokens, and returns how many of them this step may compute."""
        end = sequence.cached + length
        if self._states:
            end = self._states.end_chunk(sequence, end)
        if self._windows:
            self._windows.grow(sequence, end)
            end = min(end, self._windows.reach(sequence))
        return end - sequence.cached

    def short_of_room(self) -> list[SequenceState]:
        """The running sequences that have more tokens than their pages hold, or no window page for the next."""
        page_size = self._page_size
        short = [each for each, table in self._tables.items() if len(each.tokens) > len(table.pages) * page_size]
        if windows := self._windows:
            lacking = [each for each in self._tables if _window_end(each, len(each.tokens)) > windows.reach(each)]
            return list({*short, *lacking})
        return short

    def catch_up(self) -> None:
        """Before each step: offers what has been cached to later sequences, and takes back what has left a window."""
        for sequence, table in self._tables.items():
            if sequence.cached // self._page_size > table.published:
                self._publish(sequence, table)
        if self._windows:
            self._windows.catch_up()
        if self._states:
            self._states.catch_up()

    def release(self, sequence: SequenceState) -> None:
        """Takes back a sequence's pages, if it has any. They stay in the prefix cache, as far as that has room."""
        if sequence in self._tables:
            table = self._tables.pop(sequence)
            self._publish(sequence, table)
            self._pool.release(table.pages)
            self._free_seats.append(sequence.seat)
            self._grown.pop(sequence, None)
            if self._windows:
                self._windows.release(sequence)
            if self._states:
                self._states.release(sequence)
            if self._is_in_model:
                self.released_seats.append(sequence.seat)

    def forget(self, sequence: SequenceState) -> None:
        """For a released sequence that will not be admitted again."""
        self._hashes.pop(sequence, None)

    def take_new_pages(self) -> list[int]:
        """What the ranks' page tables lack, as `Batch.new_pages`."""
        entries: list[int] = []
        for sequence, known in self._grown.items():
            for index, page in enumerate(self._tables[sequence].pages[known:], known):
                entries += (sequence.seat, index, page)
        self._grown.clear()
        return entries

    def take_new_window_pages(self) -> list[int]:
        return self._windows.take_new_pages() if self._windows else []

    def take_state_copies(self) -> list[int]:
        return self._states.take_copies() if self._states else []

    def state_slots(self, sequences: Iterable[SequenceState]) -> list[int]:
        return list(map(self._states.slot_of, sequences)) if self._states else []

    def take_released_seats(self) -> list[int]:
        seats = self.released_seats
        self.released_seats = []
        return seats

    @property
    def _headroom(self) -> int:
        """One page for each running sequence. With fewer available, their next tokens may cause a pre-emption."""
        return len(self._tables)

    def _hashes_of(self, sequence: SequenceState) -> PageHashes:
        if sequence not in self._hashes:
            self._hashes[sequence] = PageHashes(sequence, self._page_size)
        return self._hashes[sequence]

    def _longest_hit(self, hashes: PageHashes, pages: int) -> int:
        """How many of so many cached pages the other pools can serve too."""
        while True:
            hit = self._windows.longest_hit(hashes, pages) if self._windows else pages
            pages = self._states.longest_hit(hashes, hit) if self._states else hit
            if pages == hit:
                return hit

    def _publish(self, sequence: SequenceState, table: _PageTable) -> None:
        hashes = self._hashes[sequence]
        while table.published < sequence.cached // self._page_size:
            self._pool.publish(table.pages[table.published], hashes[table.published])
            table.published += 1


def _window_end(sequence: SequenceState, tokens: int) -> int:
    """Up to where a sequence of that length must have window pages now. A prompt needs only its shortest chunk's."""
    return sequence.least_end(sequence.cached) if sequence.uncached > 1 else tokens
