"""The names under which the pools keep what they have of a prefix."""

import hashlib
from array import array

from shard.engine.sequence import SequenceState

_HASH_BYTES = 16
_SALT_BYTES = 16  # the most that BLAKE2b takes


class PageHashes:
    """Of one sequence's full pages, each computed only when asked for. Each covers all earlier pages too."""

    def __init__(self, sequence: SequenceState, page_size: int) -> None:
        self._sequence = sequence
        self._page_size = page_size
        # An adapter changes all that is cached. Its name would not do, since its files may change under that.
        self._adapter = sequence.sampling.adapter.digest[:_SALT_BYTES]
        self._hashes: list[bytes] = []

    def __getitem__(self, index: int) -> bytes:
        hashes = self._hashes
        while len(hashes) <= index:
            previous = hashes[-1] if hashes else self._sequence.sampling.cache_salt
            content = self._content(len(hashes))
            hashes.append(hashlib.blake2b(content, key=previous, salt=self._adapter, digest_size=_HASH_BYTES).digest())
        return hashes[index]

    def _content(self, index: int) -> bytes:
        """A page's tokens, and the crops that start in it, since all images have the same placeholder tokens."""
        start = index * self._page_size
        end = start + self._page_size
        content = array("I", self._sequence.tokens[start:end]).tobytes()
        for crop in self._sequence.crops:
            if start <= crop.position < end:
                content += crop.position.to_bytes(4) + crop.key
        return content
