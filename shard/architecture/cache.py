"""What a layer keeps about a sequence between steps. The planner and the shards both size the cache from this."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class KvCacheSpec:
    """A key and a value for every token, in pages."""

    kv_heads: int  # on this rank
    head_dim: int

    @property
    def elements_per_token(self) -> int:
        return 2 * self.kv_heads * self.head_dim


def cache_bytes_per_token(caches: Iterable[KvCacheSpec], item_size: int) -> int:
    """The bytes that one token takes in the caches of all these layers together."""
    return sum(cache.elements_per_token for cache in caches) * item_size
