"""The events of an answer. For each choice there may be `PromptToken`s, and then come `Delta`s. `Usage` ends it all."""

from collections.abc import Sequence
from enum import Enum, auto
from itertools import groupby
from typing import NamedTuple

from launcher.text.parsing.answer import CallDelta
from shard_proto.v1.inference_pb2 import TokenLogprobs


class Finish(Enum):
    END_TOKEN = auto()
    TOOL_CALLS = auto()  # an end token, after at least one call
    STOP_STRING = auto()
    LENGTH = auto()


class PromptToken(NamedTuple):
    """One token of a prompt that was to be scored."""

    choice: int
    token: int
    logprobs: TokenLogprobs | None  # nothing predicts the first


class Delta(NamedTuple):
    """One generated token, with what became certain through it. That may be nothing, or earlier tokens' text too."""

    choice: int
    token: int
    text: str
    calls: Sequence[CallDelta]
    logprobs: TokenLogprobs | None
    finish: Finish | None  # set on a choice's last token
    reasoning: str = ""  # it comes before the text, and that before any call that begins here
    is_reasoning: bool = False  # whether the token counts as reasoning, also if that is left inline
    stop: str | None = None  # the stop string that ended the choice


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0  # of the prompts'
    reasoning_tokens: int = 0  # of the completions'


Event = PromptToken | Delta | Usage


def merge_calls(deltas: Sequence[CallDelta]) -> list[CallDelta]:
    """One delta for each call."""
    merged = []
    for _, group in groupby(deltas, key=lambda delta: delta.number):
        of_one_call = list(group)
        merged.append(of_one_call[0]._replace(arguments="".join(delta.arguments for delta in of_one_call)))
    return merged
