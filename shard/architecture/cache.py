"""What a layer keeps about a sequence between steps. The planner and the shards both size the cache from this."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class KvCacheSpec:
    """A key and a value for every token, in pages."""

    kv_heads: int  # on this rank
    head_dim: int
    window: int = 0  # only so many of a sequence's latest tokens are read; 0 is all
    has_values: bool = True  # a latent is kept once, as a key

    @property
    def elements_per_token(self) -> int:
        return (2 if self.has_values else 1) * self.kv_heads * self.head_dim


@dataclass(frozen=True)
class StateSpec:
    """A recurrent state in float32, of one size for a sequence of any length. It cannot be rolled back."""

    elements: int  # on this rank


CacheSpec = KvCacheSpec | StateSpec


class CacheSize(NamedTuple):
    """How much every layer of each kind allocates."""

    pages: int
    window_pages: int  # for the layers with a window
    states: int

    def of(self, cache: CacheSpec) -> int:
        if isinstance(cache, StateSpec):
            return self.states
        return self.window_pages if cache.window else self.pages


def cache_bytes_per_token(caches: Iterable[CacheSpec], item_size: int) -> int:
    """The bytes that one token takes in the caches of all these layers together."""
    return sum(cache.elements_per_token for cache in caches if isinstance(cache, KvCacheSpec)) * item_size
