"""Hands out the pages of the KV cache."""


class PagePool:
    def __init__(self, count: int, page_size: int) -> None:
        self.count, self.page_size = count, page_size
        # A stack: reusing the latest pages leaves the others untouched, and so not in memory.
        self._free = list(reversed(range(count)))

    @property
    def available(self) -> int:
        return len(self._free)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def grow(self, pages: list[int], tokens: int) -> bool:
        """Extends a sequence's pages to hold that many tokens, or leaves them as they are."""
        missing = self.pages_for(tokens) - len(pages)
        if missing > self.available:
            return False
        pages.extend(self._free.pop() for _ in range(missing))
        return True

    def release(self, pages: list[int]) -> None:
        self._free.extend(reversed(pages))
        pages.clear()
