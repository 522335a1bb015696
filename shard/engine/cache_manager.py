"""Keeps the cache's books by sequence. In the engine, only this knows that the cache is made of pages."""

import hashlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass

from shard.batch import pages_for
from shard.engine.pages import PagePool
from shard.engine.sequence import SequenceState

_HASH_BYTES = 16


@dataclass(slots=True)
class _PageTable:
    pages: list[int]  # token n is in pages[n // page size]; a rejected draft can leave unused ones at the end
    published: int  # how many of the first pages have been offered to other sequences, or came from them


class CacheManager:
    def __init__(self, pages: int, page_size: int, prefix_cache_tokens: int = 0, *, is_in_model: bool = False) -> None:
        """If the cache `is_in_model`, as `Model.keeps_own_cache` says, its pages only measure its memory."""
        self.can_roll_back = not is_in_model  # whether a token may be computed in place of one that has been
        self.released_seats: list[int] = []  # of which such a model has yet to hear
        self._is_in_model = is_in_model
        self._page_size = page_size
        self._pool = PagePool(pages, max_idle=0 if is_in_model else prefix_cache_tokens // page_size)
        # A sequence is in here from `admit` to `release`, which is as long as the scheduler has it running.
        self._tables: dict[SequenceState, _PageTable] = {}
        # The hashes of a sequence's first pages. They outlast a refusal or a pre-emption, until `forget`.
        self._hashes: dict[SequenceState, list[bytes]] = {}
        self._free_seats: list[int] = []  # that have been used; there are never more seats than sequences at once
        # For each table that has grown since `take_new_pages`, how many of its pages the ranks know.
        self._grown: dict[SequenceState, int] = {}

    @property
    def usage(self) -> float:
        """The fraction of the cache that running sequences hold."""
        return 1 - self._pool.available / self._pool.count

    def admit(self, sequence: SequenceState, reusable_tokens: int) -> int | None:
        """Gives a sequence a seat, and room for all of its tokens, or returns None and takes nothing.

        Up to `reusable_tokens` of its first tokens may come from the prefix cache. Returns how many do.
        """
        pool = self._pool
        prefix = pool.find_prefix(self._page_hashes(sequence, 0, reusable_tokens // self._page_size))
        new_pages = pages_for(len(sequence.tokens), self._page_size) - len(prefix)
        if new_pages + pool.count_idle(prefix) + self._headroom > pool.available:
            return None
        pool.share(prefix)
        pages = prefix + [pool.allocate() for _ in range(new_pages)]
        sequence.seat = self._free_seats.pop() if self._free_seats else len(self._tables)
        self._tables[sequence] = _PageTable(pages, published=len(prefix))
        self._grown[sequence] = 0
        return len(prefix) * self._page_size

    def grow(self, sequence: SequenceState, tokens: int) -> bool:
        """Makes room for a running sequence to be that long, or returns False and takes nothing."""
        pages = self._tables[sequence].pages
        missing = pages_for(tokens, self._page_size) - len(pages)
        if missing <= 0:
            return True
        if missing > self._pool.available:
            return False
        self._grown.setdefault(sequence, len(pages))
        pages.extend(self._pool.allocate() for _ in range(missing))
        return True

    def grow_if_plentiful(self, sequence: SequenceState, tokens: int) -> bool:
        """Like `grow`, for tokens that are not worth the risk of a pre-emption."""
        return self._pool.available > self._headroom and self.grow(sequence, tokens)

    def short_of_room(self) -> list[SequenceState]:
        """The running sequences that have more tokens than their pages hold."""
        page_size = self._page_size
        return [each for each, table in self._tables.items() if len(each.tokens) > len(table.pages) * page_size]

    def publish_full_pages(self) -> None:
        """Offers the running sequences' cached tokens to later sequences that start the same way."""
        for sequence, table in self._tables.items():
            if sequence.cached // self._page_size > table.published:
                self._publish(sequence, table)

    def release(self, sequence: SequenceState) -> None:
        """Takes back a sequence's pages, if it has any. They stay in the prefix cache, as far as that has room."""
        if sequence in self._tables:
            table = self._tables.pop(sequence)
            self._publish(sequence, table)
            self._pool.release(table.pages)
            self._free_seats.append(sequence.seat)
            self._grown.pop(sequence, None)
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

    def take_released_seats(self) -> list[int]:
        seats = self.released_seats
        self.released_seats = []
        return seats

    @property
    def _headroom(self) -> int:
        """One page for each running sequence. With fewer available, their next tokens may cause a pre-emption."""
        return len(self._tables)

    def _publish(self, sequence: SequenceState, table: _PageTable) -> None:
        for page_hash in self._page_hashes(sequence, table.published, sequence.cached // self._page_size):
            self._pool.publish(table.pages[table.published], page_hash)
            table.published += 1

    def _page_hashes(self, sequence: SequenceState, start: int, end: int) -> Iterator[bytes]:
        """The hashes of a range of full pages, each computed only when asked for. Each covers all earlier pages too."""
        hashes = self._hashes.setdefault(sequence, [])
        for index in range(start, end):
            while len(hashes) <= index:
                previous = hashes[-1] if hashes else sequence.sampling.cache_salt
                content = self._page_content(sequence, len(hashes))
                hashes.append(hashlib.blake2b(content, key=previous, digest_size=_HASH_BYTES).digest())
            yield hashes[index]

    def _page_content(self, sequence: SequenceState, index: int) -> bytes:
        """A page's tokens, and the crops that start in it, since all images have the same placeholder tokens."""
        start = index * self._page_size
        end = start + self._page_size
        content = array("I", sequence.tokens[start:end]).tobytes()
        for crop in sequence.crops:
            if start <= crop.position < end:
                content += crop.position.to_bytes(4) + crop.key
        return content
