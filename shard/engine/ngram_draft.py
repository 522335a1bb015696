"""Guesses a sequence's next tokens: what followed the last time that its latest tokens appeared.

Checking a guess costs a row in the step, but making one is free. So every token is guessed, and how often those
guesses came true decides how many are worth a row. On text that does not repeat, none are.
"""

from array import array
from collections.abc import Sequence

_WIDTH = array("I").itemsize
# The chance that a guess is right after a match of 1, 2, ... tokens, until a sequence has shown its own.
_PRIOR = (0.1, 0.2, 0.3, 0.45, 0.55, 0.65, 0.75, 0.85)
_LEARNING_RATE = 0.15


class Lookup:
    def __init__(self) -> None:
        self._text = bytearray()
        self._chances = list(_PRIOR)
        self._source = self._matched = 0  # where the guessed continuation starts, and the length of the match

    def draft(self, tokens: Sequence[int], limit: int, least_chance: float) -> list[int]:
        """As many tokens as are, all together, at least that likely."""
        self._catch_up(tokens)
        draft: list[int] = []
        chance = 1.0
        while self._matched and len(draft) < limit:
            chance *= self._chances[min(self._matched + len(draft), len(_PRIOR)) - 1]
            if chance < least_chance:
                break
            at = self._source + len(draft)
            draft.append(tokens[at] if at < len(tokens) else draft[at - len(tokens)])
        return draft

    def _catch_up(self, tokens: Sequence[int]) -> None:
        new = tokens[len(self._text) // _WIDTH :]
        for token in new:
            if not self._matched:
                break
            right, index = tokens[self._source] == token, min(self._matched, len(_PRIOR)) - 1
            self._chances[index] += _LEARNING_RATE * (right - self._chances[index])
            self._source, self._matched = self._source + 1, (self._matched + 1) * right
        self._text += array("I", new).tobytes()
        while self._matched < len(_PRIOR) and (end := self._find(self._matched + 1)):
            self._source, self._matched = end, self._matched + 1

    def _find(self, length: int) -> int:
        """Where the latest earlier occurrence of the last tokens ends, or 0."""
        suffix, stop = self._text[-length * _WIDTH :], len(self._text) - _WIDTH
        while (at := self._text.rfind(suffix, 0, stop)) > 0 and at % _WIDTH:
            stop = at + len(suffix) - 1
        return at // _WIDTH + length if at >= 0 else 0
