"""Writes a grammar in llguidance's Lark syntax. Each method gives an expression, and adds the rules that it needs.

llguidance's lexer takes the longest lexeme, and never goes back. So literals are written a character at a time, and
text that stands beside a literal is one lexeme with it.
"""

import json
from collections.abc import Collection, Sequence
from itertools import groupby

from launcher.text.grammar import ANY_TEXT
from launcher.text.syntax.marks import ANY_MARK, Marks
from launcher.text.syntax.patterns import Either, Pattern, Slot

_SLOTS = {Slot.WORD: "/[a-zA-Z0-9]{9}/", Slot.NUMBER: "/[0-9]{1,4}/"}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def any_of(options: Sequence[str]) -> str:
    filled = [option for option in options if option.strip()]
    if not filled:
        return ""
    choice = f"({' | '.join(filled)})"
    may_be_empty = len(filled) < len(options)
    return f"{choice}?" if may_be_empty else choice


class Lark:
    def __init__(self, marks: Marks) -> None:
        self.marks = marks
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}  # by kind and body, so that nothing is defined twice
        self._count = 0

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def define(self, head: str, body: str) -> None:
        self._lines.append(f"{head}: {body}")

    def rule(self, body: str) -> str:
        return self._named("rule", body) if body.strip() else ""

    def lexeme(self, body: str) -> str:
        return self._named("lexeme", body)

    def pattern(self, pattern: Pattern, slot: str = "") -> str:
        """`slot` is the expression for a name or a key."""
        if isinstance(pattern, str):
            return self.rule(self.exactly(self.marks.mark(pattern)).replace(r'"\n"', r'"\n"?'))
        if isinstance(pattern, Either):
            return any_of([self.pattern(option, slot) for option in pattern.options])
        if isinstance(pattern, tuple):
            return " ".join(self.pattern(part, slot) for part in pattern)
        return _SLOTS.get(pattern, slot)

    def exactly(self, marked: str) -> str:
        token_of = self.marks.token_of
        return " ".join(f"<[{token_of[each]}]>" if each in token_of else quoted(each) for each in marked)

    def split_at_mark(self, literal: str) -> tuple[str, str]:
        """The plain text before the literal's first marker, and the expression for all from there on."""
        marked = self.marks.mark(literal)
        plain = ANY_MARK.split(marked)[0]
        return plain, self.exactly(marked[len(plain) :])

    def text(self, trigger: str = "", tags: Collection[int] = (), start: str = ANY_TEXT) -> str:
        """Any text, up to and with the trigger. `start` is what it must match, as far as its first tag.

        `tags` are the added tokens that it may hold. llguidance counts none of those as text.
        """
        untagged = self.ending_with(trigger, start, is_whole=True)
        if not tags:
            return untagged
        tag = self.rule(_token_ranges(tags))
        rest = self.rule(f"({self.lexeme(ANY_TEXT)} {tag})* {self.ending_with(trigger, ANY_TEXT, is_whole=True)}")
        return self.rule(f"{untagged} | {self.lexeme(start)} {tag} {rest}")

    def ending_with(self, trigger: str, expression: str, *, is_whole: bool = False) -> str:
        """Text that matches the expression, and then the trigger. If it `is_whole`, the match includes that."""
        plain, rest = self.split_at_mark(trigger)
        if not plain:
            return f"{self.lexeme(expression)} {rest}"
        if is_whole:
            body = f"({ANY_TEXT} {quoted(plain)})"
            if expression != ANY_TEXT:
                body += f" & {expression}"
        elif rest:
            body = f"{expression} {quoted(plain)}"
        else:
            body = f"({expression} & ~({ANY_TEXT} {quoted(plain)} {ANY_TEXT})) {quoted(plain)}"
        lexeme = self.lexeme(body)
        return f"{lexeme} {rest}" if rest else self._named("lazy", lexeme)

    def _named(self, kind: str, body: str) -> str:
        if (kind, body) not in self._names:
            name = self.new_name().upper() if kind == "lexeme" else self.new_name()
            self._names[kind, body] = name
            self.define(f"{name}[lazy]" if kind == "lazy" else name, body)
        return self._names[kind, body]


def _token_ranges(tokens: Collection[int]) -> str:
    ranges = []
    for _, run in groupby(enumerate(sorted(tokens)), key=lambda pair: pair[1] - pair[0]):
        ids = [token for _, token in run]
        ranges.append(f"{ids[0]}-{ids[-1]}")
    return f"<[{','.join(ranges)}]>"
