"""How models set their reasoning apart from their content."""

from dataclasses import dataclass
from enum import Enum, auto

from launcher.text.syntax.patterns import Pattern, Tag, either, tolerating


class Start(Enum):
    """Where the prompt leaves the model."""

    FREE = auto()  # it may reason first
    IN_REASONING = auto()
    PAST_REASONING = auto()
    IN_CONTENT = auto()  # even the content's opener has been written


@dataclass(frozen=True)
class Frame:
    """An answer reads: opener, reasoning, closer, content_opener, content, content_closer, and then any calls."""

    name: str
    hints: tuple[str, ...]  # a template that has this frame holds one of these
    opener: Tag
    closer: Tag
    content_opener: Pattern | None = None
    content_closers: tuple[Tag, ...] = ()

    @property
    def patterns(self) -> Pattern:
        tags = (self.opener, self.closer, *self.content_closers)
        return (*(tag.pattern for tag in tags), self.content_opener or "")


def _between(name: str, opener: str, closer: str) -> Frame:
    return Frame(name, (opener, closer), Tag(opener), Tag(closer))


_NEXT_HARMONY_MESSAGE = either("<|start|>assistant", "")

FRAMES = (
    Frame(
        "harmony",
        hints=("<|channel|>analysis",),
        opener=Tag("<|channel|>", "analysis<|message|>"),
        closer=Tag("<|end|>", "<|start|>assistant"),
        content_opener=("<|channel|>", either("final", "commentary"), either("", " <|constrain|>json"), "<|message|>"),
        content_closers=(Tag("<|end|>", _NEXT_HARMONY_MESSAGE), Tag("<|call|>", tolerating("<|start|>assistant"))),
    ),
    Frame(
        "solar",
        hints=("<|begin|>assistant<|think|>",),
        opener=Tag("<|think|>"),
        closer=Tag("<|end|>", "<|begin|>assistant"),
        content_opener="<|content|>",
        content_closers=(Tag("<|end|>", either("<|begin|>assistant", "")),),
    ),
    Frame(
        "command_r",
        hints=("<|START_THINKING|>",),
        opener=Tag("<|START_THINKING|>"),
        closer=Tag("<|END_THINKING|>"),
        content_opener="<|START_RESPONSE|>",
        content_closers=(Tag("<|END_RESPONSE|>"),),
    ),
    Frame(
        "kimi_3",
        hints=("<|open|>think",),
        opener=Tag("<|open|>think<|sep|>"),
        closer=Tag("<|close|>think<|sep|>"),
        content_opener="<|open|>response<|sep|>",
        content_closers=(Tag("<|close|>response<|sep|>"), Tag("<|close|>message<|sep|>")),
    ),
    Frame(
        "apriel",
        hints=("[BEGIN FINAL RESPONSE]",),
        opener=Tag("Here are my reasoning steps:"),
        closer=Tag("[BEGIN FINAL RESPONSE]"),
        content_closers=(Tag("[END FINAL RESPONSE]"),),
    ),
    Frame("gemma_4", hints=("<|channel>thought",), opener=Tag("<|channel>", "thought\n"), closer=Tag("<channel|>")),
    _between("mistral", "[THINK]", "[/THINK]"),
    _between("seed", "<seed:think>", "</seed:think>"),
    _between("apertus", "<|inner_prefix|>", "<|inner_suffix|>"),
    _between("think", "<think>", "</think>"),
)
"""A model gets the first whose hint is in its template."""
