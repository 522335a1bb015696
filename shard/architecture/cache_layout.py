"""How a cache of so many tokens is divided among the kinds of layer, and what it costs.

The full layers get a page for every token. Short sequences would rather have that memory as window pages or as states,
and a long one as pages, but the division is fixed at the start. So window pages and states each get at most as many
bytes as the pages do, which leaves either kind of traffic about half of what it could have had at best. Only
where the context is too short for long sequences do the window pages get more.
"""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property

from shard.architecture.cache import CacheSize, CacheSpec, KvCacheSpec, StateSpec, cache_bytes_per_token

SPARE_STATES = 2  # that no sequence gets: one for the rows that pad a batch, and one for the trial of a CUDA graph

_STATE_ITEM_SIZE = 4
_FEWEST_SEQUENCES = 4  # for which even a small cache has windows and states
_FEWEST_SNAPSHOTS = 3  # of a shared beginning, of the end of a prompt, and of the end of its answer
_STATES_PER_SEAT = 3  # the running one, and the snapshots of a prompt and of its answer
_PREFIX_SHARE = 8  # a large cache has one part in so many for the windows or the states of its cached prefixes
_LONG_WINDOW = 4096  # few requests outgrow one like this, so they need as many window pages as pages
_LONGEST_WHOLE_CROP = 1280  # tokens that see each other, and so are one chunk; Gemma 4's images have up to 1,120
_MOST_FREE_TOKENS = 1 << 22  # for a model in which a token takes no memory


@dataclass(frozen=True)
class CacheLayout:
    caches: tuple[CacheSpec, ...]  # of one rank's layers
    item_size: int  # of a key's or a value's element
    seats: int  # how many sequences may run at once
    step_tokens: int
    max_context: int
    page_size: int = 16

    @cached_property
    def window(self) -> int:
        """The largest of any layer, which all layers with a window keep. It is 0 if none has one."""
        return max((cache.window for cache in self.caches if isinstance(cache, KvCacheSpec)), default=0)

    @cached_property
    def bytes_per_token(self) -> int:
        """Of a token that every layer has."""
        return cache_bytes_per_token(self.caches, self.item_size)

    @cached_property
    def bytes_per_state(self) -> int:
        """Of one sequence's recurrent state, in all layers together."""
        return sum(cache.elements for cache in self.caches if isinstance(cache, StateSpec)) * _STATE_ITEM_SIZE

    def bytes_for(self, tokens: int) -> int:
        """Of a cache in which one sequence can grow to this length."""
        return self._paged_bytes(tokens) + (self._states(tokens) + SPARE_STATES) * self.bytes_per_state

    def tokens_in(self, room: int) -> int:
        """The largest cache that takes no more than so many bytes."""
        if not self.bytes_per_token:
            return _MOST_FREE_TOKENS if room >= self.bytes_for(0) else 0
        too_many = (max(0, room) // (self._full_bytes or self.bytes_per_token) + 1) * _PREFIX_SHARE
        return max(0, bisect_right(range(too_many), room, key=self.bytes_for) - 1)

    def size_for(self, tokens: int) -> CacheSize:
        """What sequences may use of it. With as many window pages as pages, one page table serves all layers."""
        pages = -(-tokens // self.page_size)
        window_pages = -(-self._window_tokens(tokens) // self.page_size)
        return CacheSize(pages, window_pages, self._states(tokens))

    def snapshots_for(self, prefix_cache_tokens: int) -> int:
        """How many states a prefix cache of that size may keep."""
        if not self.bytes_per_state or prefix_cache_tokens < self.page_size:
            return 0
        return max(_FEWEST_SNAPSHOTS, prefix_cache_tokens * self.bytes_per_token // self.bytes_per_state)

    @cached_property
    def _window_bytes(self) -> int:
        """Of a token, in the layers with a window."""
        sliding = [cache for cache in self.caches if isinstance(cache, KvCacheSpec) and cache.window]
        return cache_bytes_per_token(sliding, self.item_size)

    @property
    def _full_bytes(self) -> int:
        return self.bytes_per_token - self._window_bytes

    def _paged_bytes(self, tokens: int) -> int:
        return tokens * self._full_bytes + self._window_tokens(tokens) * self._window_bytes

    def _window_tokens(self, tokens: int) -> int:
        if not self.window:
            return tokens
        wanted = max(self._windows_of(self.seats), tokens // _PREFIX_SHARE)
        if self._full_bytes and self.window < _LONG_WINDOW:
            equal_bytes = tokens * self._full_bytes // self._window_bytes
            # With a short context, pages would lie idle for want of windows, even if requests used half of it.
            for_the_pages = tokens * 2 * (self.window + 2 * self.page_size) // self.max_context
            wanted = min(wanted, max(equal_bytes, for_the_pages))
        return min(tokens, max(wanted, self._windows_of(min(self.seats, _FEWEST_SEQUENCES))))

    def _windows_of(self, sequences: int) -> int:
        """The most tokens that so many hold in a step. A window may begin in one page and end in another."""
        return sequences * (self.window + 2 * self.page_size) + max(self.step_tokens, _LONGEST_WHOLE_CROP)

    def _states(self, tokens: int) -> int:
        if not self.bytes_per_state:
            return 0
        if not self.bytes_per_token:
            return self.seats
        affordable = self._paged_bytes(tokens) // self.bytes_per_state
        wanted = max(_STATES_PER_SEAT * self.seats, affordable // _PREFIX_SHARE)
        return max(min(wanted, affordable), min(self.seats, _FEWEST_SEQUENCES) + _FEWEST_SNAPSHOTS)
