"""Remembers which prefixes a replica has seen, so that a conversation's next turn goes where its history is."""

from collections import OrderedDict
from collections.abc import Sequence

from launcher.router.requests.prefix_hashes import BLOCK_TOKENS, prefix_hashes
from launcher.router.requests.prepared import PreparedPrompt


class SeenPrefixes:
    """A guess at a replica's prefix cache. The shard may have evicted a prefix, which costs only time."""

    def __init__(self, capacity_tokens: int) -> None:
        self._capacity_blocks = capacity_tokens // BLOCK_TOKENS
        # The least recently used comes first. A block is always newer than those that continue it, so a prefix is
        # forgotten from its end.
        self._hashes: OrderedDict[int, None] = OrderedDict()

    def add(self, prompt: PreparedPrompt, generated: Sequence[int] = ()) -> None:
        if not self._capacity_blocks:
            return
        known = prompt.prefix_hashes
        rest = [*prompt.tokens[len(known) * BLOCK_TOKENS :], *generated]
        hashes = known + prefix_hashes(rest, previous=known[-1] if known else 0)
        for prefix_hash in reversed(hashes[: self._capacity_blocks]):
            self._hashes[prefix_hash] = None
            self._hashes.move_to_end(prefix_hash)
        while len(self._hashes) > self._capacity_blocks:
            self._hashes.popitem(last=False)

    def match(self, prompt: PreparedPrompt) -> int:
        """How many of the first tokens it has seen."""
        matched = 0
        for prefix_hash in prompt.prefix_hashes:
            if prefix_hash not in self._hashes:
                break
            matched += BLOCK_TOKENS
        return matched
