"""Hands out the pages of the KV cache, and keeps full ones for later sequences that start the same way."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence

from shard_proto.v1.engine_pb2 import Crop


class PagePool:
    """A full page is known by a hash of its tokens and crops, and of all before them. It is never written again."""

    def __init__(self, count: int, page_size: int, max_idle: int = 0) -> None:
        self.count, self.page_size, self._max_idle = count, page_size, max_idle
        # A stack: reusing the latest pages leaves the others untouched, and so not in memory.
        self._free = list(reversed(range(count)))
        self._users = [0] * count
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # known, with no user; longest unused first

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def keys(
        self, tokens: Sequence[int], known: list[bytes], pages: int, crops: Sequence[Crop] = ()
    ) -> Iterator[bytes]:
        """Those of the first pages of these tokens. `known` is where a sequence keeps them between calls."""
        for index in range(pages):
            if index == len(known):
                content = array("I", tokens[index * self.page_size : (index + 1) * self.page_size]).tobytes()
                for crop in crops:
                    if crop.position // self.page_size == index:
                        content += crop.position.to_bytes(4) + crop.key
                known.append(hashlib.blake2b(content, key=known[-1] if known else b"", digest_size=16).digest())
            yield known[index]

    def claim(self, keys: Iterator[bytes], tokens: int, spare: int) -> tuple[list[int], int] | None:
        """Pages for a new sequence and how many of its tokens they hold already, if that leaves `spare` pages."""
        pages = []
        for key in keys:
            if key not in self._by_key:
                break
            pages.append(self._by_key[key])
        if self.pages_for(tokens) - sum(page not in self._idle for page in pages) + spare > self.available:
            return None
        for page in pages:
            self._idle.pop(page, None)
            self._users[page] += 1
        found = len(pages) * self.page_size
        self.grow(pages, tokens)
        return pages, found

    def grow(self, pages: list[int], tokens: int) -> bool:
        """Extends a sequence's pages to hold that many tokens, or leaves them as they are."""
        missing = self.pages_for(tokens) - len(pages)
        if missing > self.available:
            return False
        for _ in range(missing):
            if not self._free:
                self._forget_oldest()
            pages.append(self._free.pop())
            self._users[pages[-1]] = 1
        return True

    def publish(self, page: int, key: bytes) -> None:
        if self._max_idle and key not in self._by_key:
            self._by_key[key], self._key_of[page] = page, key

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # a prefix's end is forgotten before its start, without which it is useless
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._free.append(page)
        pages.clear()
        while len(self._idle) > self._max_idle:
            self._forget_oldest()

    def _forget_oldest(self) -> None:
        page, _ = self._idle.popitem(last=False)
        del self._by_key[self._key_of.pop(page)]
        self._free.append(page)
