"""Finds out what a chat template does, by having it write a known conversation."""

import json
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import product

from launcher.text.conversation import AS_A_PART, Habits
from launcher.text.parsing.answer import AnswerParser, Expectation
from launcher.text.parsing.expressions import Expressions
from launcher.text.schemas.values import readings
from launcher.text.syntax.calls import CallSyntax
from launcher.text.syntax.catalog import CALL_SYNTAXES
from launcher.text.syntax.frames import FRAMES, Frame, Start
from launcher.text.syntax.marks import Marks
from launcher.text.template import USUAL_OPTIONS, ChatError, ChatMessage, ChatTemplate, PromptOptions
from launcher.text.tools import Tools

_NAME = "sample_function"
_ARGUMENTS = {"count": 7, "place": "a sample"}
_PARAMETERS = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "description": "How many."},
        "place": {"type": "string", "description": "Where."},
    },
    "required": ["count", "place"],
}
_TOOLS = Tools([{"name": _NAME, "description": "Does something.", "parameters": _PARAMETERS}])
_ID = "a1b2c3d4e"
_QUESTION = {"role": "user", "content": "a sample question"}
_CALL = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "tool_call_id": _ID, "name": _NAME, "content": "a sample result"}
_REPLY = {"role": "assistant", "content": "zzz"}
_THOUGHT = "a sample thought"
_NATIVE = Habits(lists_tools=True, writes_calls=True, writes_results=True)
_AS_HISTORY = PromptOptions(add_generation_prompt=False)


def find_frame(template: ChatTemplate) -> Frame | None:
    return next((frame for frame in FRAMES if any(hint in template.source for hint in frame.hints)), None)


def find_habits(template: ChatTemplate, added_tokens: Collection[str]) -> Habits:
    lists_tools = _NAME in _render(template, _NATIVE, [_QUESTION])
    habits = _habits_of_one_that_writes_calls(template)
    if habits is None and lists_tools and (syntax := _hinted_syntax(template, added_tokens)):
        habits = Habits(syntax, writes_results=True)
    if habits is None:
        return _with_reasoning(template, Habits())
    writes_results = str(_RESULT["content"]) in _render(template, habits, [_QUESTION, _CALLING, _RESULT])
    return _with_reasoning(template, replace(habits, lists_tools=lists_tools, writes_results=writes_results))


def _habits_of_one_that_writes_calls(template: ChatTemplate) -> Habits | None:
    # A syntax with no marker is known only at the very start of an answer, which follows one of these.
    preludes = [
        _render(template, _NATIVE, [_QUESTION, _REPLY]).rpartition(_REPLY["content"])[0],
        _render(template, _NATIVE, [_QUESTION], USUAL_OPTIONS),
    ]
    for as_text, wants_none in product((False, True), repeat=2):
        habits = replace(_NATIVE, wants_arguments_as_text=as_text, wants_none_beside_calls=wants_none)
        written = _render(template, habits, [_QUESTION, _CALLING])
        after_question = written.rpartition(_QUESTION["content"])[2]
        answers = [written[len(os.path.commonprefix([written, each])) :] for each in preludes]  # noqa: RUF071 - no paths
        for syntax in CALL_SYNTAXES:
            if syntax.openers[0].anywhere:
                texts = [after_question] if syntax.openers[0].trigger in after_question else []
            else:
                texts = [text for text in answers if text.startswith(tuple(tag.trigger for tag in syntax.openers))]
            if any(_reads_the_call(syntax, text) for text in texts):
                return replace(habits, syntax=syntax)
    return None


def _reads_the_call(syntax: CallSyntax, text: str) -> bool:
    expectation = Expectation(Start.PAST_REASONING, True, {_NAME: readings(_PARAMETERS)})
    parser = AnswerParser(Expressions(None, syntax, Marks({}, "")), expectation, hidden=set(), id_seed="")
    try:
        return [json.loads(call.arguments) for call in parser.push(text, last=True).calls] == [_ARGUMENTS]
    except ValueError:
        return False


def _hinted_syntax(template: ChatTemplate, added_tokens: Collection[str]) -> CallSyntax | None:
    places: tuple[Collection[str], ...] = (template.source, added_tokens)
    return next((each for place in places for each in CALL_SYNTAXES if any(hint in place for hint in each.hints)), None)


def _with_reasoning(template: ChatTemplate, habits: Habits) -> Habits:
    # Most templates keep reasoning only within a turn that calls tools.
    turns: list[ChatMessage] = [_CALLING, _RESULT] if habits.writes_calls else [_REPLY]
    thinking = {**turns[0], "reasoning_content": _THOUGHT}
    for key in ("reasoning_content", "reasoning", "thinking", AS_A_PART):
        candidate = replace(habits, reasoning_key=key)
        prompt = _render(template, candidate, [_QUESTION, thinking, *turns[1:]])
        prints_the_parts = repr(_THOUGHT) in prompt or json.dumps(_THOUGHT) in prompt
        if _THOUGHT in prompt and not prints_the_parts:
            with_both = _render(template, candidate, [_QUESTION, {**thinking, **_REPLY}, *turns[1:]])
            return replace(candidate, takes_reasoning_beside_content=bool(with_both))
    return habits


def _render(
    template: ChatTemplate, habits: Habits, messages: Sequence[ChatMessage], options: PromptOptions = _AS_HISTORY
) -> str:
    """Gives "" if the template fails."""
    try:
        return template.render(*habits.adapt(messages, _TOOLS), options=options)
    except ChatError:
        return ""
