"""The grammar of a whole answer: reasoning, content and calls. It allows no call that the parser would not check."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from launcher.text.grammar import ANY_TEXT, json_rule
from launcher.text.grammars.arguments import arguments_rule
from launcher.text.grammars.lark import Lark, any_of, quoted
from launcher.text.schemas.keywords import Schema
from launcher.text.syntax.calls import CallSyntax
from launcher.text.syntax.frames import Frame, Start
from launcher.text.syntax.marks import Marks
from launcher.text.syntax.patterns import Tag

_GAP = r'"\n"? "\n"?'  # models write one before and after their reasoning
_GAP_IN_A_LEXEME = r"/\n{0,2}/"
_WHITE_SPACE = r"/[ \t\r\n]*/"


@dataclass(frozen=True)
class Demands:
    start: Start
    format_rule: str | None = None
    functions: Mapping[str, Schema] = field(default_factory=dict)  # those that may be called
    must_call: bool = False
    parallel: bool = True
    in_json: Collection[str] = ()  # the functions whose arguments are JSON in any syntax


class AnswerGrammar:
    def __init__(self, frame: Frame | None, syntax: CallSyntax, marks: Marks, tags: Collection[int]) -> None:
        """`tags` are the added tokens, such as <table>, that a model may write as text."""
        self._frame = frame
        self._syntax = syntax
        self._lark = Lark(marks)
        call_markers = marks.tokens_in(syntax.patterns)
        self._content_tags = set(tags) - call_markers
        self._reasoning_tags = set(tags) | call_markers  # a model may think about a call
        if frame:
            self._reasoning_tags -= marks.tokens_in(frame.closer.trigger)
            self._content_tags -= marks.tokens_in(tuple(tag.trigger for tag in frame.content_closers))

    def write(self, demands: Demands) -> str:
        is_forced = demands.must_call or demands.format_rule is not None
        answer = self._forced(demands) if is_forced else self._free(demands)
        frame = self._frame
        if frame is None or demands.start not in (Start.FREE, Start.IN_REASONING):
            return self._lark.finish(answer)

        lark = self._lark
        reasoning = self._text_until(frame.closer, self._reasoning_tags)
        if is_forced:
            after_opener = f"{reasoning} {_GAP} {answer}"
        else:
            after_opener = any_of([f"{reasoning} {answer}", lark.text(tags=self._reasoning_tags)])
        if demands.start is Start.IN_REASONING:
            return lark.finish(after_opener)
        may_start_with_text = not is_forced and not frame.content_opener
        opener = self._tag_beside_text(frame.opener) if may_start_with_text else f"{_GAP} {self._tag(frame.opener)}"
        return lark.finish(f"{opener} {after_opener} | {answer}")

    def _forced(self, demands: Demands) -> str:
        lark = self._lark
        content_opener = self._content_opener(demands)
        options = []
        if demands.functions:
            openers = any_of([self._tag(tag) for tag in self._syntax.openers])
            options.append(f"{openers} {self._calls(demands)}")
        if demands.format_rule and not demands.must_call:
            optional_opener = f"({content_opener})?" if content_opener else ""
            options.append(f"{optional_opener} {lark.rule(demands.format_rule)}")
        return lark.rule(" | ".join(options))

    def _free(self, demands: Demands) -> str:
        lark = self._lark
        calls = self._calls(demands)
        openers = self._syntax.openers
        tags = self._content_tags
        if self._frame and self._frame.content_opener:
            all_calls = lark.rule(f"{any_of([self._tag(tag) for tag in openers])} {calls}")
            closed = [f"{self._text_until(tag, tags)} {all_calls}?" for tag in self._frame.content_closers]
            content = any_of([lark.text(tags=tags), *closed])
            return lark.rule(f"{all_calls} | {self._content_opener(demands)} {content}")

        only_first = [tag for tag in openers if not tag.anywhere]
        reasoning_opener = [self._frame.opener] if self._frame and demands.start is Start.FREE else []
        start = self._not_starting_with([*only_first, *reasoning_opener])
        before_calls = [self._text_until(tag, tags, start) for tag in openers if tag.anywhere]
        before_calls += map(self._tag_beside_text, only_first)
        return lark.rule(f"{lark.text(tags=tags, start=start)} | {any_of(before_calls)} {calls}")

    def _calls(self, demands: Demands) -> str:
        """All that follows an opener."""
        lark = self._lark
        syntax = self._syntax
        options = []
        for name, schema in demands.functions.items():
            if name in demands.in_json:
                arguments = lark.rule(json_rule(schema))
            else:
                arguments = arguments_rule(lark, syntax, schema, self._content_tags)
            options.append(f"{lark.pattern(syntax.head, lark.exactly(name))} {arguments}")
        call = lark.rule(f"{any_of(options)} {lark.pattern(syntax.tail)}")
        further = ""
        if demands.parallel and syntax.between is not None:
            further = f"({lark.pattern(syntax.between)} {call})*"
        return lark.rule(f"{call} {further} {lark.pattern(syntax.closer)}")

    def _content_opener(self, demands: Demands) -> str:
        if self._frame and self._frame.content_opener and demands.start is not Start.IN_CONTENT:
            return self._lark.pattern(self._frame.content_opener)
        return ""

    def _tag(self, tag: Tag) -> str:
        lark = self._lark
        return f"{lark.exactly(lark.marks.mark(tag.trigger))} {lark.pattern(tag.rest)}"

    def _tag_beside_text(self, tag: Tag) -> str:
        """For a place where free text may stand instead, which `_not_starting_with` keeps from swallowing the tag."""
        lark = self._lark
        plain, rest = lark.split_at_mark(tag.trigger)
        lexeme = lark.lexeme(f"{_GAP_IN_A_LEXEME} {quoted(plain)}" if plain else _GAP_IN_A_LEXEME)
        return f"{lexeme} {rest} {lark.pattern(tag.rest)}"

    def _not_starting_with(self, tags: list[Tag]) -> str:
        halves = [self._lark.split_at_mark(tag.trigger) for tag in tags]
        triggers = [quoted(plain) for plain, rest in halves if not rest]
        if not triggers:
            return ANY_TEXT
        return f"({ANY_TEXT} & ~({_WHITE_SPACE} {any_of(triggers)} {ANY_TEXT}))"

    def _text_until(self, tag: Tag, tags: Collection[int], start: str = ANY_TEXT) -> str:
        return f"{self._lark.text(tag.trigger, tags, start)} {self._lark.pattern(tag.rest)}"
