"""A call once all that can be costly has been done to it.

It is what a helper sends back and what the journal keeps, so all of it can be pickled, and quickly: what may be long is
bytes, text, an array or a protobuf message. With the tokens, it decides every byte of the answer.
"""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from launcher.text.parsing.answer import Expectation
from launcher.text.stream import StopText
from shard_proto.v1.engine_pb2 import Sampling, Submit


class NeedsImages(Exception):
    """Ends a preparation, which is to begin again once these URLs are fetched. They are by their place in the chat."""

    def __init__(self, urls: Mapping[int, str]) -> None:
        super().__init__(urls)
        self.urls = urls


class PreparedPrompt(NamedTuple):
    submit: Submit  # with only its tokens and crops
    prefix_hashes: "array[int]"
    echo: str  # its text, if the answer repeats that
    image_bytes: int
    max_tokens: int

    @property
    def tokens(self) -> Sequence[int]:
        return self.submit.prompt


class PreparedChoice(NamedTuple):
    prompt: PreparedPrompt
    seed: int
    resumed: "array[int]"  # the tokens that the client has already
    # The same when a client sends the request again to the same generation. It leaves out a seed of the server's.
    fingerprint: int


class TextRules(NamedTuple):
    """How tokens become reasoning, content and tool calls."""

    stops: Sequence[str]
    turn_ends: Sequence[str]  # those of the stops with which the chat format ends a turn, and that no client sent
    stop_text: StopText
    continues_text: bool
    shows_special_tokens: bool
    expectation: Expectation | None  # None if the answer can be only content


class PreparedCall(NamedTuple):
    id: str
    created: int  # in seconds since 1970
    generation: int
    destination: str  # the name of its model
    model_name: str  # that of its adapter, if it has one
    prompts: Sequence[PreparedPrompt]
    choices: Sequence[PreparedChoice]
    sampling: Sampling  # without the seed and max_tokens, which each choice has of its own
    text_rules: TextRules
    style: Any  # it may have a `size`
    ignored: Sequence[str] = ()  # the parts of the request that have no effect, for the log
    priority: int | None = None  # what the request asks for, until the service has settled it by the key

    @property
    def is_resumed(self) -> bool:
        return any(choice.resumed for choice in self.choices)

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.tokens) for prompt in self.prompts)

    @property
    def image_bytes(self) -> int:
        """A shard holds a copy for each choice."""
        return sum(choice.prompt.image_bytes for choice in self.choices)

    @property
    def size(self) -> int:
        """About how many bytes it takes."""
        in_prompts = sum(prompt.image_bytes for prompt in self.prompts)
        in_prompts += sum(len(choice.prompt.echo) for choice in self.choices)
        tokens = self.prompt_tokens + sum(len(choice.resumed) for choice in self.choices)
        return in_prompts + 4 * tokens + len(self.sampling.grammar) + int(getattr(self.style, "size", 0))
