"""The pages of the layers with a window. A sequence takes them chunk by chunk, and gives them back as it moves on."""

from collections import deque
from dataclasses import dataclass

from shard.batch import pages_for
from shard.engine.pools.hashes import PageHashes
from shard.engine.pools.pages import PagePool
from shard.engine.sequence import SequenceState

_LANDMARKS = 3  # of a sequence: where it left the cached pages, the end of its prompt, and its own end


@dataclass(slots=True)
class _Window:
    """Its numbers count pages from the start of the sequence."""

    hashes: PageHashes
    first: int
    pages: deque[int]  # from `first` on
    published: int
    known: int  # up to where the ranks' tables have it
    wanted: list[range]  # by its landmarks

    @property
    def end(self) -> int:
        return self.first + len(self.pages)


class WindowPages:
    """A page that has left a window stays in the prefix cache, but is the first to go unless a landmark needs it.

    One long prompt would otherwise push out every window that is worth keeping.
    """

    def __init__(self, count: int, page_size: int, window: int, step_tokens: int, prefix_cache_tokens: int) -> None:
        # The full layers keep a prompt's first pages, and these its last. Without more room, they might never meet.
        idle_tokens = prefix_cache_tokens and prefix_cache_tokens + _LANDMARKS * window
        self.pool = PagePool(count, max_idle=idle_tokens // page_size)
        self._page_size = page_size
        self._window = window
        self._step_tokens = step_tokens
        self._windows: dict[SequenceState, _Window] = {}
        self._grown: set[SequenceState] = set()  # since `take_new_pages`

    def can_hold(self, start: int, end: int) -> bool:
        """Whether a chunk of these positions fits, if its sequence runs alone."""
        return pages_for(end, self._page_size) - self._first_needed(start) <= self.pool.count

    def longest_hit(self, hashes: PageHashes, pages: int) -> int:
        """The longest prefix, of up to so many pages, whose whole window is in the prefix cache."""
        index = pages - 1
        while index >= self._first_needed(pages * self._page_size):
            if self.pool.find(hashes[index]) is None:
                pages = index
            index -= 1
        return pages

    def has_room_for(self, sequence: SequenceState, hashes: PageHashes, hit: int) -> bool:
        shared = self._shared(hashes, hit)
        needed = self._first_pages(sequence, hit, len(shared)) + self.pool.count_idle(shared)
        return needed + len(self._windows) <= self.pool.available

    def admit(self, sequence: SequenceState, hashes: PageHashes, hit: int, landmarks: tuple[int, ...]) -> None:
        """A landmark is a length, in pages like `hit`, at which a later sequence is likely to take over."""
        shared = self._shared(hashes, hit)
        self.pool.share(shared)
        pages = deque(shared)
        pages.extend(self.pool.allocate() for _ in range(self._first_pages(sequence, hit, len(shared))))
        first = hit - len(shared)
        wanted = [self._pages_of_landmark(each) for each in landmarks]
        self._windows[sequence] = _Window(hashes, first, pages, published=hit, known=first, wanted=wanted)
        self._grown.add(sequence)

    def reach(self, sequence: SequenceState) -> int:
        """Up to which position the sequence has pages."""
        return self._windows[sequence].end * self._page_size

    def missing(self, sequence: SequenceState, end: int) -> int:
        """How many more pages it takes to reach that position."""
        return pages_for(end, self._page_size) - self._windows[sequence].end

    def grow(self, sequence: SequenceState, end: int) -> None:
        """Towards that position, as far as there are pages."""
        count = min(self.missing(sequence, end), self.pool.available)
        if count > 0:
            self._windows[sequence].pages.extend(self.pool.allocate() for _ in range(count))
            self._grown.add(sequence)

    def catch_up(self) -> None:
        """Publishes full pages, and takes back those that no token still to be computed can see."""
        for sequence, window in self._windows.items():
            self._publish(sequence, window)
            first_needed = self._first_needed(sequence.cached)
            while window.first < first_needed:
                self._drop_first(window)

    def release(self, sequence: SequenceState) -> None:
        window = self._windows.pop(sequence)
        self._grown.discard(sequence)
        self._publish(sequence, window)
        for index in self._pages_of_landmark(window.published):  # the first of these may have left the window already
            self.pool.favour(window.hashes[index])
        while window.pages:
            self._drop_first(window)

    def take_new_pages(self) -> list[int]:
        """What the ranks' window tables lack, as `Batch.new_window_pages`."""
        entries: list[int] = []
        for sequence in self._grown:
            window = self._windows[sequence]
            for index in range(max(window.known, window.first), window.end):
                entries += (sequence.seat, index, window.pages[index - window.first])
            window.known = window.end
        self._grown.clear()
        return entries

    def _first_needed(self, position: int) -> int:
        """The first page that the token at this position sees."""
        return max(0, position + 1 - self._window) // self._page_size

    def _pages_of_landmark(self, pages: int) -> range:
        """One more than its window, since a chat's next turn may differ in the last tokens before it."""
        return range(self._first_needed((pages - 1) * self._page_size), pages)

    def _shared(self, hashes: PageHashes, hit: int) -> list[int]:
        return self.pool.find_prefix(hashes[index] for index in range(self._first_needed(hit * self._page_size), hit))

    def _first_pages(self, sequence: SequenceState, hit: int, shared: int) -> int:
        """A newcomer takes as many as it will ever hold for its prompt, or it would soon have to make way again."""
        start = hit * self._page_size
        end = max(min(len(sequence.tokens), start + self._window + self._step_tokens), sequence.least_end(start))
        return min(pages_for(end, self._page_size) - hit, self.pool.count - shared)

    def _publish(self, sequence: SequenceState, window: _Window) -> None:
        while window.published < sequence.cached // self._page_size:
            self.pool.publish(window.pages[window.published - window.first], window.hashes[window.published])
            window.published += 1

    def _drop_first(self, window: _Window) -> None:
        index = window.first
        if index < window.published and any(index in pages for pages in window.wanted):
            self.pool.favour(window.hashes[index])
        self.pool.release([window.pages.popleft()])
        window.first += 1
