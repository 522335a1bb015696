"""Remembers which prefixes a replica has seen, so that a conversation's next turn goes where its history is."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile

_BLOCK = 64


def _keys(tokens: Sequence[int]) -> Iterator[int]:
    key = 0
    for end in range(_BLOCK, len(tokens) + 1, _BLOCK):
        yield (key := hash((key, *tokens[end - _BLOCK : end])))


class SeenPrefixes:
    """A guess: the shard may have evicted one, which costs only time."""

    def __init__(self, capacity_tokens: int) -> None:
        self._capacity = capacity_tokens // _BLOCK
        self._keys: OrderedDict[int, None] = OrderedDict()

    def add(self, tokens: Sequence[int]) -> None:
        for key in reversed(list(islice(_keys(tokens), self._capacity))):
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > self._capacity:
            self._keys.popitem(last=False)

    def match(self, tokens: Sequence[int]) -> int:
        """How many of the first tokens it has seen."""
        return _BLOCK * sum(1 for _ in takewhile(self._keys.__contains__, _keys(tokens)))
