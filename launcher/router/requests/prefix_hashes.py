"""Names for the starts of a prompt, by which the router tells which replica has seen them."""

from array import array
from collections.abc import Sequence

BLOCK_TOKENS = 64


def prefix_hashes(tokens: Sequence[int], previous: int = 0) -> "array[int]":
    """For each whole block, a hash of all the tokens up to its end. It is the same in every process.

    `previous` is the hash of the block before these tokens.
    """
    hashes = array("q")
    for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        previous = hash((previous, *tokens[end - BLOCK_TOKENS : end]))
        hashes.append(previous)
    return hashes
