"""How one model holds a conversation: its templates, its syntax of calls, and the frame around its reasoning."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from launcher.text.detection import find_frame, find_habits
from launcher.text.grammars.answer import AnswerGrammar, Demands
from launcher.text.parsing.answer import AnswerParser, Expectation
from launcher.text.parsing.expressions import Expressions
from launcher.text.syntax.frames import Start
from launcher.text.syntax.marks import Marks
from launcher.text.syntax.patterns import write
from launcher.text.template import ChatError, ChatMessage, ChatTemplate, PromptOptions
from launcher.text.tools import Tools


class Dialect:
    def __init__(
        self,
        template: ChatTemplate,
        tool_template: ChatTemplate | None,
        added_tokens: Mapping[str, int],
        special_ids: Collection[int],
    ) -> None:
        """A `tool_template` is for the requests that have tools."""
        self._template = template
        self._tool_template = tool_template or template
        self.habits = find_habits(self._tool_template, added_tokens)
        self._habits_without_tools = find_habits(template, added_tokens) if tool_template else self.habits
        self.syntax = self.habits.syntax
        self.frame = find_frame(template)

        # llguidance knows these only by their ids. Any other added token is to it the text that it spells.
        markers = {
            text: token
            for text, token in added_tokens.items()
            if token in special_ids or (text.startswith("<") and text.endswith(">"))
        }
        self._tags = [token for token in markers.values() if token not in special_ids]
        frame_patterns = self.frame.patterns if self.frame else ""
        frame_marks = Marks(markers, frame_patterns)
        self._special_in_frame = {token for token in frame_marks.by_token if token in special_ids}
        self._without_calls = Expressions(self.frame, None, frame_marks)
        self._with_calls = Expressions(self.frame, self.syntax, Marks(markers, (frame_patterns, self.syntax.patterns)))

    def render(
        self, messages: Sequence[ChatMessage], tools: Tools | None, image_placeholder: str, options: PromptOptions
    ) -> str:
        template = self._tool_template if tools else self._template
        habits = self.habits if tools else self._habits_without_tools
        try:
            return template.render(*habits.adapt(messages, tools), image_placeholder, options)
        except ChatError:
            if tools is None:
                raise
        # Some templates fail on a function that lacks what the APIs make optional.
        blanks = {"description": "", "parameters": {"type": "object", "properties": {}}}
        filled = replace(tools, functions=[{"name": each["name"], **blanks, **each} for each in tools.functions])
        return template.render(*habits.adapt(messages, filled), image_placeholder, options)

    def start_after(self, prompt_end: str, continued: str | None = None) -> Start:
        """`continued` is the text of the message that the model goes on with, if it does."""
        frame = self.frame
        if frame is None:
            return Start.PAST_REASONING
        opener = write(frame.opener.pattern).rstrip()
        closer = write(frame.closer.pattern)
        if continued is not None:
            is_open = opener in continued and closer not in continued.rpartition(opener)[2]
            return Start.IN_REASONING if is_open else Start.IN_CONTENT
        prompt_end = prompt_end.rstrip()
        if prompt_end.endswith(opener):
            return Start.IN_REASONING
        if frame.content_opener and prompt_end.endswith(write(frame.content_opener)):
            return Start.IN_CONTENT
        has_closed = prompt_end.endswith(closer) and prompt_end.removesuffix(closer).rstrip().endswith(opener)
        # Where a closer also ends the user's turn, it tells nothing by itself.
        if has_closed or (prompt_end.endswith(closer) and not frame.content_opener):
            return Start.PAST_REASONING
        return Start.FREE

    def grammar(self, demands: Demands) -> str:
        marks = self._expressions(bool(demands.functions)).marks
        return AnswerGrammar(self.frame, self.syntax, marks, self._tags).write(demands)

    def marks(self, expectation: Expectation) -> Marks:
        return self._expressions(bool(expectation.functions)).marks

    def parser(self, expectation: Expectation, id_seed: str, *, shows_special: bool = False) -> AnswerParser:
        hidden = set() if shows_special else self._special_in_frame
        return AnswerParser(self._expressions(bool(expectation.functions)), expectation, hidden, id_seed)

    def _expressions(self, has_calls: bool) -> Expressions:
        return self._with_calls if has_calls else self._without_calls
