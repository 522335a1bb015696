"""The events of an answer. For each choice there may be `PromptToken`s, and then come `Delta`s. `Usage` ends it all."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from launcher.text.calls import CallDelta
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


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int


Event = PromptToken | Delta | Usage
