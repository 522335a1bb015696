"""Speculative decoding by n-gram lookup: guesses that a sequence goes on as it did when its last tokens last appeared.

Checking a guess costs a row in the step, but making one is free. So every token is guessed, and how often those
guesses came true decides how many go into a draft. On text that does not repeat, none do.
"""

from array import array
from collections.abc import Sequence

_TOKEN_BYTES = array("I").itemsize
# The chance that a guess is right after a match of 1, 2, ... tokens, until a sequence has shown its own.
_PRIOR_CHANCES = (0.1, 0.2, 0.3, 0.45, 0.55, 0.65, 0.75, 0.85)
_LONGEST_NGRAM = len(_PRIOR_CHANCES)  # longer matches are not searched for, and share its chance
_LEARNING_RATE = 0.15


class NgramDrafter:
    """Serves one sequence, whose tokens may only grow from one call to the next."""

    def __init__(self) -> None:
        self._history = bytearray()  # the tokens seen so far, as bytes, which Python can search quickly
        self._chances = list(_PRIOR_CHANCES)
        # The last `_matched` tokens equal those just before position `_source`, so the token there is the next guess.
        # With no match, `_source` means nothing.
        self._matched = 0
        self._source = 0

    def draft(self, tokens: Sequence[int], limit: int, min_chance: float) -> list[int]:
        """The longest draft, up to `limit` tokens, that has at least that chance of being right as a whole."""
        new_tokens = tokens[len(self._history) // _TOKEN_BYTES :]
        self._check_guesses(tokens, new_tokens)
        self._history += array("I", new_tokens).tobytes()
        self._lengthen_match()

        draft: list[int] = []
        chance = 1.0
        while self._matched and len(draft) < limit:
            chance *= self._chances[_chance_index(self._matched + len(draft))]
            if chance < min_chance:
                break
            source = self._source + len(draft)
            if source < len(tokens):
                draft.append(tokens[source])
            else:  # the text repeats with a period that is shorter than the draft
                draft.append(draft[source - len(tokens)])
        return draft

    def _check_guesses(self, tokens: Sequence[int], new_tokens: Sequence[int]) -> None:
        """Follows the match through the new tokens for as long as it holds, and learns from each guess."""
        for token in new_tokens:
            if not self._matched:
                return
            was_right = tokens[self._source] == token
            index = _chance_index(self._matched)
            self._chances[index] += _LEARNING_RATE * (float(was_right) - self._chances[index])
            self._source += 1
            self._matched = self._matched + 1 if was_right else 0

    def _lengthen_match(self) -> None:
        while self._matched < _LONGEST_NGRAM:
            source = self._find(self._matched + 1)
            if source is None:
                return
            self._source = source
            self._matched += 1

    def _find(self, length: int) -> int | None:
        """The position that follows the latest earlier occurrence of the last `length` tokens."""
        ngram = self._history[-length * _TOKEN_BYTES :]
        search_end = len(self._history) - _TOKEN_BYTES
        while True:
            offset = self._history.rfind(ngram, 0, search_end)
            if offset < 0:
                return None
            if offset % _TOKEN_BYTES == 0:
                return offset // _TOKEN_BYTES + length
            search_end = offset + len(ngram) - 1  # those bytes matched across the boundaries of tokens


def _chance_index(matched: int) -> int:
    return min(matched, _LONGEST_NGRAM) - 1
