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
        self._max_idle = max_idle
        self._references = [0] * count
        # A stack: reusing the latest pages leaves the others untouched, and so not in memory.
        self._free = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # the least recently used comes first
        # The published pages. Each of these is the inverse of the other.
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        """How many pages `allocate` can give."""
        return len(self._free) + len(self._idle)

    def find_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """The published pages with these hashes, up to the first that is missing."""
        pages = []
        for page_hash in hashes:
            if page_hash not in self._page_by_hash:
                break
            pages.append(self._page_by_hash[page_hash])
        return pages

    def count_idle(self, pages: Iterable[int]) -> int:
        return sum(page in self._idle for page in pages)

    def share(self, pages: Iterable[int]) -> None:
        """Adds a reference to each of these published pages."""
        for page in pages:
            self._idle.pop(page, None)
            self._references[page] += 1

    def allocate(self) -> int:
        """Takes an available page. An idle one is evicted only if none is free."""
        if not self._free:
            self._evict_oldest()
        page = self._free.pop()
        self._references[page] = 1
        return page

    def publish(self, page: int, page_hash: bytes) -> None:
        """Lets later sequences find a full page, unless the prefix cache is off or has that content already."""
        if self._max_idle and page_hash not in self._page_by_hash:
            self._page_by_hash[page_hash] = page
            self._hash_by_page[page] = page_hash

    def release(self, pages: Sequence[int]) -> None:
        """Drops a reference to each page of one sequence."""
        for page in reversed(pages):  # a prefix's end is to be evicted before its start, without which it is useless
            self._references[page] -= 1
            if self._references[page]:
                continue
            if page in self._hash_by_page:
                self._idle[page] = None
            else:
                self._free.append(page)
        while len(self._idle) > self._max_idle:
            self._evict_oldest()

    def _evict_oldest(self) -> None:
        page, _ = self._idle.popitem(last=False)
        page_hash = self._hash_by_page.pop(page)
        del self._page_by_hash[page_hash]
        self._free.append(page)
