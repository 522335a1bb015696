"""Tells a marker that is a token of its own from the same letters spelt out, which are only text.

Parsers and grammars work on *marked* text, in which each such token is one character. Those are lone surrogates, which
no tokenizer can give.
"""

import re
from collections.abc import Collection, Mapping

from launcher.text.syntax.patterns import Pattern, literals

END = "\udfff"  # follows an answer's last character
ANY_MARK = re.compile("([\ud800-\udfff])")
_FIRST_MARK = 0xD800


class Marks:
    def __init__(self, tokens: Mapping[str, int], patterns: Pattern) -> None:
        """Those of `tokens`, by their text, that occur in the patterns get a mark."""
        all_text = "\0".join(literals(patterns))
        texts = sorted((text for text in tokens if text in all_text), key=len, reverse=True)
        self._by_text = {text: chr(_FIRST_MARK + index) for index, text in enumerate(texts)}
        self.by_token = {tokens[text]: mark for text, mark in self._by_text.items()}
        self.token_of = {mark: token for token, mark in self.by_token.items()}

    def mark(self, text: str) -> str:
        for token_text, mark in self._by_text.items():
            text = text.replace(token_text, mark)
        return text

    def tokens_in(self, pattern: Pattern) -> set[int]:
        marked = self.mark("\0".join(literals(pattern)))
        return {self.token_of[mark] for mark in ANY_MARK.findall(marked)}

    def spelling(self, hidden: Collection[int] = ()) -> dict[int, str]:
        """For `str.translate`, to make plain text of marked text."""
        table = {ord(mark): "" if self.token_of[mark] in hidden else text for text, mark in self._by_text.items()}
        return {**table, ord(END): ""}
