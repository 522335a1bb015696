"""A model's syntax as regular expressions over marked text. They are compiled once, when the model is loaded."""

import re

from launcher.text.parsing.cursor import Expression
from launcher.text.parsing.notation import Notation
from launcher.text.schemas.branches import KEY
from launcher.text.syntax.calls import CallSyntax, KeyedArguments, MarkedArguments
from launcher.text.syntax.frames import Frame
from launcher.text.syntax.marks import END, Marks
from launcher.text.syntax.patterns import Either, Pattern, Slot, Tag
from launcher.text.tools import FUNCTION_NAME

SPACE = r"[ \t\r\n]{0,16}+"
_NEWLINES = r"\n{0,4}"
_SLOTS = {
    Slot.NAME: f"(?P<name>{FUNCTION_NAME})",
    Slot.KEY: f"(?P<key>{KEY})",
    Slot.WORD: r"[\w-]{1,64}",
    Slot.NUMBER: r"\d{1,9}",
}


def _any(sources: list[str]) -> str:
    return "(?:" + "|".join(sources) + ")" if sources else "(?!)"


class Sources:
    """Writes patterns as regular expressions. None ends in white space, which may belong to the text that follows."""

    def __init__(self, marks: Marks) -> None:
        self._marks = marks

    def exactly(self, text: str) -> str:
        return re.escape(self._marks.mark(text))

    def pattern(self, pattern: Pattern) -> str:
        if isinstance(pattern, str):
            return "".join(SPACE + self.exactly(word) for word in pattern.split())
        if isinstance(pattern, Either):
            options = [self.pattern(option) for option in pattern.options + pattern.tolerated]
            return _any(sorted(options, key=len, reverse=True))
        if isinstance(pattern, tuple):
            return "".join(map(self.pattern, pattern))
        return SPACE + _SLOTS[pattern]

    def tag(self, tag: Tag) -> str:
        return self.exactly(tag.trigger) + self.pattern(tag.rest)


class ArgumentExpressions:
    def __init__(self, syntax: CallSyntax, sources: Sources) -> None:
        style = syntax.arguments
        self.start = SPACE + r"\{"
        self.notation = Notation(sources.exactly(style.quote) if isinstance(style, MarkedArguments) else "")
        if not isinstance(style, KeyedArguments):
            return

        keys = [sources.pattern(style.key)]
        if style.json_key:
            keys.append(f"(?P<in_json>{sources.pattern(style.json_key)})")
        tail = sources.pattern(syntax.tail)
        self.start = _any([self.start, *keys, tail])
        self.next_key = Expression(f"(?:{sources.pattern(style.separator)})?{_any(keys)}|(?P<ahead>{tail})")
        self.padding = Expression(sources.exactly(style.padding))
        self.after_json = Expression(sources.pattern(style.closer))
        # A model may forget to close its very last value.
        forgotten = f"(?P<ahead>{tail}{sources.pattern(syntax.closer)}{SPACE}{END})"
        self.padded_closer = Expression(f"{sources.exactly(style.padding + style.closer)}|{forgotten}")
        self.closer = Expression(f"(?:{sources.exactly(style.padding)})?{sources.exactly(style.closer)}|{forgotten}")


class Expressions:
    def __init__(self, frame: Frame | None, syntax: CallSyntax | None, marks: Marks) -> None:
        """Without a syntax, they are for answers that may call nothing."""
        sources = Sources(marks)
        self.marks = marks
        self.syntax = syntax
        at_start = []  # of the answer, or of what follows one of its parts
        in_text = []
        if syntax:
            self.arguments = ArgumentExpressions(syntax, sources)
            head = f"{sources.pattern(syntax.head)}(?P<ahead>{self.arguments.start})"
            at_start.append(_any([sources.tag(tag) for tag in syntax.openers]) + head)
            in_text.append(_any([sources.tag(tag) for tag in syntax.openers if tag.anywhere]) + head)
            tail = sources.pattern(syntax.tail)
            self.next_call = Expression(
                _any([] if syntax.between is None else [tail + sources.pattern(syntax.between)]) + head
            )
            self.end_of_calls = Expression(f"{tail}(?:{sources.pattern(syntax.closer)})?")
        if frame:
            at_start.append(f"(?P<reasoning>{sources.tag(frame.opener)})")
            self.end_of_reasoning = Expression(_NEWLINES + sources.tag(frame.closer))
            self.newlines = Expression(_NEWLINES)
            if frame.content_opener:
                at_start.append(f"(?P<content>{sources.pattern(frame.content_opener)})")
            closers = [sources.tag(tag) for tag in frame.content_closers]
            at_start += closers
            in_text += closers
        self.has_framed_content = bool(frame and frame.content_opener)
        self.part = Expression(rf"[ \t\r\n]{{0,16}}{_any(at_start)}")
        self.end_of_text = Expression(_any(in_text))
        self.only_space_is_left = Expression(SPACE + END)
