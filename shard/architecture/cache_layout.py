"""How a cache of so many tokens is divided among the kinds of layer, and what it costs."""

from dataclasses import dataclass

from shard.architecture.cache import CacheSpec, StateSpec, cache_bytes_per_token

_STATE_ITEM_SIZE = 4


@dataclass(frozen=True)
class CacheLayout:
    caches: tuple[CacheSpec, ...]  # of one rank's layers
    item_size: int  # of a key's or a value's element
    seats: int  # how many sequences may run at once
    step_tokens: int

    @property
    def bytes_per_token(self) -> int:
        """Of a token that every layer has."""
        return cache_bytes_per_token(self.caches, self.item_size)

    @property
    def bytes_per_state(self) -> int:
        """Of one sequence's recurrent state, in all layers together."""
        return sum(cache.elements for cache in self.caches if isinstance(cache, StateSpec)) * _STATE_ITEM_SIZE

    def bytes_for(self, tokens: int) -> int:
        """Of a cache in which one sequence can grow to this length."""
        return tokens * self.bytes_per_token + self.seats * self.bytes_per_state

    def tokens_in(self, room: int) -> int:
        """The largest cache that takes no more than so many bytes."""
        return max(0, room - self.bytes_for(0)) // self.bytes_per_token
