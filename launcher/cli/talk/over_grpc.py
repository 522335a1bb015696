"""A model that is reached at `--address`."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.cli.server_http import Unreachable
from launcher.cli.talk.model import AnswerError, Piece, Prompt, Sampling
from launcher.client import NO_SERVER, Client, ClientError


class GrpcModel:
    def __init__(self, address: str, asked_for: str, api_key: str | None, tls: Path | bool) -> None:
        """Raises Unreachable if no server is there."""
        self._client = Client(address, api_key=api_key, tls=tls)
        self._asked_for = asked_for
        try:
            info = self._client.info(model=asked_for)
            if not asked_for and info["task"] not in ("", "generate"):
                info = self._first_that_generates() or info
        except ClientError as error:
            raise Unreachable(error) if str(error).startswith(NO_SERVER) else _answer_error(error) from None
        self.name: str = asked_for or info["model"]
        self.task: str = info["task"] or "generate"
        self.has_chat_template: bool = info["has_chat_template"]

    def _first_that_generates(self) -> dict[str, Any] | None:
        """That one answers a request which names no model."""
        for model in self._client.status()["models"]:
            if model["task"] == "generate":
                with suppress(ClientError):  # the key may not use it
                    return self._client.info(model=model["name"])
        return None

    def stream(self, prompt: Prompt, sampling: Sampling, *, separate_reasoning: bool = False) -> Iterator[Piece]:
        fields = {"model": self._asked_for, "separate_reasoning": separate_reasoning or None, **sampling._asdict()}
        try:
            for result in self._client.stream(prompt, **fields):
                yield Piece(result.text, result.reasoning, result.finish_reason)
        except ClientError as error:
            raise _answer_error(error) from None


def _answer_error(error: ClientError) -> AnswerError:
    if error.code == "UNAUTHENTICATED":
        return AnswerError("the API key is missing or wrong; set LAUNCHER_API_KEY")
    return AnswerError(error, is_users_mistake=error.code in ("INVALID_ARGUMENT", "NOT_FOUND"))
