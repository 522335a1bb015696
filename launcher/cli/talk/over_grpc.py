"""A model that is reached at `--address`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher.cli.talk.model import AnswerError, Piece, Prompt, Sampling
from launcher.client import Client, ClientError


class GrpcModel:
    def __init__(self, address: str, asked_for: str, api_key: str | None, tls: Path | bool) -> None:
        self._client = Client(address, api_key=api_key, tls=tls)
        self._asked_for = asked_for
        with _as_answer_error():
            info = self._client.info(model=asked_for)
        self.name: str = asked_for or info["model"]
        self.only_continues_text = not info["has_chat_template"] and info["task"] in ("", "generate")

    def stream(self, prompt: Prompt, sampling: Sampling, *, separate_reasoning: bool = False) -> Iterator[Piece]:
        fields = {"model": self._asked_for, "separate_reasoning": separate_reasoning or None, **sampling._asdict()}
        with _as_answer_error():
            for result in self._client.stream(prompt, **fields):
                yield Piece(result.text, result.reasoning, result.finish_reason)


@contextmanager
def _as_answer_error() -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        if error.code == "UNAUTHENTICATED":
            raise AnswerError("the API key is missing or wrong; set LAUNCHER_API_KEY") from None
        raise AnswerError(error, is_users_mistake=error.code in ("INVALID_ARGUMENT", "NOT_FOUND")) from None
