"""A running server's model, whichever protocol reaches it."""

import os
from collections.abc import Iterator
from typing import NamedTuple, Protocol

EXIT_USAGE = 2

Message = dict[str, str]
Prompt = str | list[Message]
"""Text to continue, or a conversation."""


class Sampling(NamedTuple):
    max_tokens: int | None
    temperature: float
    seed: int | None


class Piece(NamedTuple):
    text: str
    reasoning: str
    finish_reason: str | None


class AnswerError(Exception):
    def __init__(self, message: object, *, is_users_mistake: bool = False) -> None:
        super().__init__(str(message))
        self.exit_code = EXIT_USAGE if is_users_mistake else os.EX_TEMPFAIL


class RemoteModel(Protocol):
    name: str
    task: str
    has_chat_template: bool

    def stream(self, prompt: Prompt, sampling: Sampling, *, separate_reasoning: bool = False) -> Iterator[Piece]:
        """Goes on where it was if the connection breaks. Without `separate_reasoning`, model.reasoning decides."""
