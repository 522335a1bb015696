"""The grammar that keeps a model's tool calls well formed, in llguidance's Lark syntax."""

import json
from collections.abc import Callable, Sequence

from launcher.text.grammar import json_rule
from launcher.text.tools import Dialect, Tools

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_TEXT_RULE = r"TEXT: /(.|\n)*/"
_TEXT_THAT_IS_NO_OBJECT = r"/[^{](.|\n)*/"


def call_grammar(
    dialect: Dialect, tools: Tools, answer_rule: str | None, marker_rule: Callable[[str], str], tags_rule: str = ""
) -> str:
    """The grammar of a whole answer that may hold calls.

    `answer_rule` is for an answer without calls, if that is constrained too. `marker_rule` gives the rule for one of
    the dialect's markers. `tags_rule` matches the added tokens that free text may hold, such as <think>.
    """

    def literal(*texts: str) -> str:
        rules = [marker_rule(text) if text in dialect.markers else json.dumps(text) for text in texts if text]
        return " ".join(rules)

    allows_several = tools.parallel and dialect.between and not tools.only
    further_calls = f"({literal(*dialect.between)} call)*" if allows_several else ""
    calls = f"calls: {literal(dialect.before)} call {further_calls} {literal(*dialect.after)}"
    start, *helper_rules = _start_rules(tools, literal(dialect.opener), answer_rule, tags_rule)
    rules = [start, *_call_rules(dialect, tools), calls, *helper_rules]
    return "\n".join(rules)


def _call_rules(dialect: Dialect, tools: Tools) -> list[str]:
    """Defines `call`, as a choice among the functions."""
    functions = [function for function in tools.functions if tools.only in (None, function["name"])]
    rules = []
    for index, function in enumerate(functions):
        head = json.dumps(dialect.call_head(function["name"]))
        parameters = function.get("parameters") or _NO_ARGUMENTS
        arguments = json_rule({**parameters, "type": "object"})
        rules.append(f'call_{index}: {head} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: {arguments}")
    any_call = " | ".join(f"call_{index}" for index in range(len(functions)))
    return [*rules, f"call: {any_call}"]


def _start_rules(tools: Tools, opener: str, answer_rule: str | None, tags_rule: str) -> Sequence[str]:
    """Defines `start`, and then what else that needs beside `calls`. `opener` is a rule too."""
    if tools.choice == "required":
        return [f"start: {opener} calls"]
    if answer_rule:
        return [f"start: answer | {opener} calls", f"answer: {answer_rule}"]
    if not opener:
        return [f"start: calls | {_TEXT_THAT_IS_NO_OBJECT}"]
    is_opener_plain_text = opener.startswith('"')
    if is_opener_plain_text:  # free text could swallow it, so a lazy rule ends that at the first opener
        return ["start: TEXT | opening calls", _TEXT_RULE, f"opening[lazy]: TEXT {opener}"]
    tagged_text = f"(({tags_rule}) TEXT)*" if tags_rule else ""
    return [f"start: TEXT {tagged_text} ({opener} calls)?", _TEXT_RULE]
