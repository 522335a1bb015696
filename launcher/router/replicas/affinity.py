"""Remembers which prefixes a replica has seen, so that a conversation's next turn goes where its history is."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import islice

_BLOCK_TOKENS = 64


def _prefix_hashes(tokens: Sequence[int]) -> Iterator[int]:
    """For each whole block, a hash of all the tokens up to its end."""
    prefix_hash = 0
    for end in range(_BLOCK_TOKENS, len(tokens) + 1, _BLOCK_TOKENS):
        block = tokens[end - _BLOCK_TOKENS : end]
        prefix_hash = hash((prefix_hash, *block))
        yield prefix_hash


class SeenPrefixes:
    """A guess at a replica's prefix cache. The shard may have evicted a prefix, which costs only time."""

    def __init__(self, capacity_tokens: int) -> None:
        self._capacity_blocks = capacity_tokens // _BLOCK_TOKENS
        # The least recently used comes first. A block is always newer than those that continue it, so a prefix is
        # forgotten from its end.
        self._hashes: OrderedDict[int, None] = OrderedDict()

    def add(self, tokens: Sequence[int]) -> None:
        hashes = list(islice(_prefix_hashes(tokens), self._capacity_blocks))
        for prefix_hash in reversed(hashes):
            self._hashes[prefix_hash] = None
            self._hashes.move_to_end(prefix_hash)
        while len(self._hashes) > self._capacity_blocks:
            self._hashes.popitem(last=False)

    def match(self, tokens: Sequence[int]) -> int:
        """How many of the first tokens it has seen."""
        matched = 0
        for prefix_hash in _prefix_hashes(tokens):
            if prefix_hash not in self._hashes:
                break
            matched += _BLOCK_TOKENS
        return matched
