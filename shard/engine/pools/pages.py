"""Hands out the pages of the KV cache, and keeps full ones for later sequences that start the same way."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class PagePool:
    """Every page is in one of three states.

    - In use: at least one sequence refers to it.
    - Idle: none does, but it is published, so a later sequence can find it by its hash. This is the prefix cache.
    - Free: it holds nothing of value.

    A published page is full, and is not written again before it is evicted.
    """

    def __init__(self, count: int, max_idle: int = 0) -> None:
        self.count = count
        self.max_idle = max_idle
        self._references = [0] * count
        # A stack: reusing the latest pages leaves the others untouched, and so not in memory.
        self._free = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # the least recently used comes first
        # Idle pages that are evicted only when there is no other, in the same order, and the hashes that make them so.
        self._favoured_idle: OrderedDict[int, None] = OrderedDict()
        self._favoured: set[bytes] = set()
        # The published pages. Each of these is the inverse of the other.
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        """How many pages `allocate` can give."""
        return len(self._free) + len(self._idle) + len(self._favoured_idle)

    @property
    def usage(self) -> float:
        return 1 - self.available / self.count

    def find(self, page_hash: bytes) -> int | None:
        return self._page_by_hash.get(page_hash)

    def find_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """The published pages with these hashes, up to the first that is missing."""
        pages = []
        for page_hash in hashes:
            if page_hash not in self._page_by_hash:
                break
            pages.append(self._page_by_hash[page_hash])
        return pages

    def count_idle(self, pages: Iterable[int]) -> int:
        return sum(not self._references[page] for page in pages)

    def share(self, pages: Iterable[int]) -> None:
        """Adds a reference to each of these published pages."""
        for page in pages:
            self._idle.pop(page, None)
            self._favoured_idle.pop(page, None)
            self._references[page] += 1

    def allocate(self) -> int:
        """Takes an available page. An idle one is evicted only if none is free."""
        if not self._free:
            self._evict_oldest()
        page = self._free.pop()
        self._references[page] = 1
        return page

    def publish(self, page: int, page_hash: bytes) -> None:
        """Lets later sequences find a full page, unless the prefix cache is off or that content is in use already.

        It replaces an idle twin, which would be evicted before the pages that follow it, and so cut them off.
        """
        was_favoured = page_hash in self._favoured
        self.discard(page_hash)
        if was_favoured:
            self._favoured.add(page_hash)
        if self.max_idle and page_hash not in self._page_by_hash:
            self._page_by_hash[page_hash] = page
            self._hash_by_page[page] = page_hash

    def favour(self, page_hash: bytes) -> None:
        """Has the page with that content, if there is one, outlast all that are not favoured."""
        page = self.find(page_hash)
        if page is not None:
            self._favoured.add(page_hash)
            self.refresh(page)

    def refresh(self, page: int) -> None:
        """Counts a published page as just used."""
        self.share([page])
        self.release([page])

    def discard(self, page_hash: bytes) -> None:
        """Frees the page with that content, if there is one and it is idle."""
        page = self.find(page_hash)
        if page is not None and not self._references[page]:
            self._evict(page)

    def release(self, pages: Sequence[int]) -> None:
        """Drops a reference to each page of one sequence."""
        for page in reversed(pages):  # a prefix's end is to be evicted before its start, without which it is useless
            self._references[page] -= 1
            if self._references[page]:
                continue
            if page not in self._hash_by_page:
                self._free.append(page)
            elif self._hash_by_page[page] in self._favoured:
                self._favoured_idle[page] = None
            else:
                self._idle[page] = None
        while len(self._idle) + len(self._favoured_idle) > self.max_idle:
            self._evict_oldest()

    def _evict_oldest(self) -> None:
        self._evict(next(iter(self._idle or self._favoured_idle)))

    def _evict(self, page: int) -> None:
        self._idle.pop(page, None)
        self._favoured_idle.pop(page, None)
        page_hash = self._hash_by_page.pop(page)
        self._favoured.discard(page_hash)
        del self._page_by_hash[page_hash]
        self._free.append(page)
