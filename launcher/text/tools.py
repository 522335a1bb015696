"""The tools that a request offers, and the dialects in which models write their calls."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

_STARTS_OF_A_TAG = ("<", "[T")  # as in <tool_call> and [TOOL_CALLS], but not the bracket of a JSON list


@dataclass(frozen=True)
class Tools:
    functions: Sequence[Mapping[str, Any]]  # each has a name, and perhaps a description and parameters
    choice: Literal["none", "auto", "required"] = "auto"
    only: str | None = None  # the name of the one function that must be called, once
    parallel: bool = True  # whether an answer may hold several calls


@dataclass(frozen=True)
class Dialect:
    """Calls read: opener, before, call, between, call, after. One call is {"name": NAME, ARGUMENTS_KEY: {...}}."""

    opener: str  # "" if the calls are the whole answer
    before: str = ""
    between: tuple[str, ...] = ()  # empty if there is only ever one call
    after: tuple[str, ...] = ()
    arguments_key: str = "arguments"
    id_prefix: str = "call_"
    in_template: bool = True  # if not, `tool_prompt` tells the model of the tools

    @property
    def markers(self) -> set[str]:
        """The parts that a tokenizer may have as tokens of their own."""
        parts = (self.opener, *self.between, *self.after)
        return {part for part in parts if part.startswith(_STARTS_OF_A_TAG)}

    def call_head(self, name: str) -> str:
        """The text of a call up to its arguments."""
        return f'{{"name": {json.dumps(name)}, "{self.arguments_key}": '


_HERMES = Dialect(
    opener="<tool_call>",
    before="\n",
    between=("\n", "</tool_call>", "\n", "<tool_call>", "\n"),
    after=("\n", "</tool_call>"),
)
# Mistral's template takes only ids of nine letters and digits, so they have no prefix.
_MISTRAL = Dialect(opener="[TOOL_CALLS]", before=" [", between=(", ",), after=("]",), id_prefix="")
_LLAMA = Dialect(opener="", arguments_key="parameters")
_TAUGHT_IN_PROMPT = replace(_HERMES, in_template=False)


def dialect_of(template: str) -> Dialect:
    """Guesses it from the source of the chat template."""
    if "tools" not in template:
        return _TAUGHT_IN_PROMPT
    if "<tool_call>" in template:
        return _HERMES
    if "[TOOL_CALLS]" in template:
        return _MISTRAL
    if '"parameters": ' in template and "ipython" in template:
        return _LLAMA
    return _TAUGHT_IN_PROMPT
