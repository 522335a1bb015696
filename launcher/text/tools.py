"""Tool calls: how a model is told of tools, and the grammar that keeps its calls well formed."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from launcher.text.grammar import json_rule

Message = Mapping[str, Any]
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_ANY_TEXT = r"/(.|\n)*/"


@dataclass(frozen=True)
class Tools:
    functions: Sequence[Mapping[str, Any]]  # each with a name, and perhaps a description and parameters
    choice: Literal["none", "auto", "required"] = "auto"
    only: str | None = None
    parallel: bool = True


@dataclass(frozen=True)
class Dialect:
    """Calls read: opener, before, call, between, call, after. One call is {"name": NAME, KEY: ARGUMENTS}."""

    opener: str  # "" if the calls are the whole answer
    before: str = ""
    between: tuple[str, ...] = ()  # empty if there is only ever one
    after: tuple[str, ...] = ()
    key: str = "arguments"
    id_prefix: str = "call_"
    in_template: bool = True

    @property
    def markers(self) -> set[str]:
        """The parts that a tokenizer may have as tokens of their own."""
        return {part for part in (self.opener, *self.between, *self.after) if part.startswith(("<", "[T"))}

    def head(self, name: str) -> str:
        return f'{{"name": {json.dumps(name)}, "{self.key}": '


_HERMES: dict[str, Any] = {
    "opener": "<tool_call>",
    "before": "\n",
    "between": ("\n", "</tool_call>", "\n", "<tool_call>", "\n"),
    "after": ("\n", "</tool_call>"),
}


def dialect_of(template: str) -> Dialect:
    if "tools" in template and "<tool_call>" in template:
        return Dialect(**_HERMES)
    if "tools" in template and "[TOOL_CALLS]" in template:  # its template takes only ids of nine letters and digits
        return Dialect("[TOOL_CALLS]", " [", (", ",), ("]",), id_prefix="")
    if "tools" in template and '"parameters": ' in template and "ipython" in template:
        return Dialect("", key="parameters")
    return Dialect(**_HERMES, in_template=False)


def grammar(dialect: Dialect, tools: Tools, answer: str | None, spell: Callable[[str], str], asides: str = "") -> str:
    """`answer` is the rule for a reply without calls, if that is constrained too.

    `spell` gives the rule for a marker. `asides` is one for other tokens that free text may hold, such as <think>.
    """

    def parts(texts: Sequence[str]) -> str:
        return " ".join(spell(text) if text in dialect.markers else json.dumps(text) for text in texts if text)

    functions = [each for each in tools.functions if tools.only in (None, each["name"])]
    rules = [
        f'call_{index}: {json.dumps(dialect.head(each["name"]))} arguments_{index} "}}"\n'
        f"arguments_{index}: {json_rule({**(each.get('parameters') or _NO_ARGUMENTS), 'type': 'object'})}"
        for index, each in enumerate(functions)
    ]
    more = f"({parts(dialect.between)} call)*" if tools.parallel and dialect.between and not tools.only else ""
    rules += [
        f"call: {' | '.join(f'call_{index}' for index in range(len(functions)))}",
        f"calls: {parts([dialect.before])} call {more} {parts(dialect.after)}",
    ]
    opener = parts([dialect.opener])
    if tools.choice == "required":
        start = f"{opener} calls"
    elif answer:
        start, rules = f"answer | {opener} calls", [*rules, f"answer: {answer}"]
    elif not dialect.opener:
        start = r"calls | /[^{](.|\n)*/"
    elif opener.startswith('"'):  # lazy, so that the free text ends at the first opener
        start, rules = "TEXT | opening calls", [*rules, f"TEXT: {_ANY_TEXT}", f"opening[lazy]: TEXT {opener}"]
    else:
        start = f"TEXT {f'(({asides}) TEXT)*' if asides else ''} ({opener} calls)?"
        rules.append(f"TEXT: {_ANY_TEXT}")
    return "\n".join([f"start: {start}", *rules])


def spelt_out(messages: Sequence[Message], tools: Tools | None, dialect: Dialect) -> list[Message]:
    """The conversation in plain turns, for a template that knows nothing of tools."""
    plain = list(_plain_turns(messages, dialect))
    if not tools or tools.choice == "none":
        return plain
    listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in tools.functions)
    example = _written([{"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}], dialect)
    lesson = f"You can call these functions:\n{listed}\n\nTo call one, reply in this form:\n{example}"
    # In the first turn, whichever it is: some templates refuse a system message.
    first, *rest = plain
    return [{**first, "content": _joined(lesson, first["content"])}, *rest]


def _joined(text: str, content: Any) -> Any:
    return f"{text}\n\n{content}" if isinstance(content, str) else [{"type": "text", "text": f"{text}\n\n"}, *content]


def _written(calls: Sequence[Mapping[str, Any]], dialect: Dialect) -> str:
    texts = (f"{dialect.head(call['name'])}{json.dumps(call['arguments'], ensure_ascii=False)}}}" for call in calls)
    return dialect.opener + dialect.before + "".join(dialect.between).join(texts) + "".join(dialect.after)


def _plain_turns(messages: Sequence[Message], dialect: Dialect) -> Iterator[Message]:
    results: list[str] = []
    for message, following in zip(messages, [*messages[1:], {}], strict=True):
        if message["role"] == "tool":
            results.append(f"<tool_response>\n{message['content']}\n</tool_response>")
            if following.get("role") != "tool":
                yield {"role": "user", "content": "\n".join(results)}
                results = []
        elif calls := message.get("tool_calls"):
            written = _written([call["function"] for call in calls], dialect)
            yield {"role": message["role"], "content": f"{message['content']}\n{written}".lstrip()}
        else:
            yield message
