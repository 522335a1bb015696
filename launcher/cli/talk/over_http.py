"""A model that is reached at `--url`, through OpenAI's routes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

from launcher.cli.options import print_note
from launcher.cli.server_http import Refused, ServerHttp, Unreachable
from launcher.cli.talk.model import AnswerError, Piece, Prompt, Sampling

_USERS_MISTAKES = (400, 404)
_RECONNECT_SECONDS = 20.0  # for a router to be replaced
_RECONNECT_PAUSE = 0.25


class HttpModel:
    def __init__(self, server: ServerHttp, asked_for: str) -> None:
        """Raises Unreachable if no shardkeeper is there, or one whose streams cannot be resumed over HTTP."""
        self._server = server
        self._naming = {"model": asked_for} if asked_for else {}
        with _as_answer_error():
            models = server.status().get("models")
            if models is None:  # as after an upgrade, until the server is restarted
                raise Unreachable(f"{server.url} is an older shardkeeper; give its gRPC address to --address")
            listed = self._find(asked_for, models)
        self.name: str = listed["id"]
        own_name = listed.get("root")  # of the model behind an alias or an adapter
        facts = {each["name"]: each for each in models}.get(own_name, {})  # A routed worker has none.
        self._is_a_worker = not facts
        self.task: str = facts.get("task") or "generate"
        self.has_chat_template: bool = facts.get("has_chat_template", True)

    def _find(self, asked_for: str, models: list[dict[str, Any]]) -> Any:
        """With no name, the server takes the first model that generates."""
        if asked_for:
            return self._server.get(f"/v1/models/{quote(asked_for)}")
        other_tasks = [each["name"] for each in models if each["task"] != "generate"]
        listed = self._server.get("/v1/models")["data"]
        if not listed:
            raise AnswerError(f"{self._server.url} has no model that this API key may use")
        return min(listed, key=lambda each: each.get("root") in other_tasks)

    def stream(self, prompt: Prompt, sampling: Sampling, *, separate_reasoning: bool = False) -> Iterator[Piece]:
        body = {key: value for key, value in sampling._asdict().items() if value is not None}
        body |= {**self._naming, "stream": True, "return_token_ids": True}
        with _as_answer_error():
            try:
                if isinstance(prompt, str):
                    max_tokens = sampling.max_tokens or self._room_after(prompt)
                    yield from self._resuming("/v1/completions", body | {"prompt": prompt, "max_tokens": max_tokens})
                else:
                    body |= {"separate_reasoning": True} if separate_reasoning else {}
                    yield from self._resuming("/v1/chat/completions", body | {"messages": prompt})
            except Unreachable as error:
                raise AnswerError(error) from None

    def _room_after(self, prompt: str) -> int:
        """OpenAI's completions would otherwise end after 16 tokens."""
        counted = self._server.post("/tokenize", {**self._naming, "prompt": prompt}, timeout=None)
        return max(1, int(counted["max_model_len"] - counted["count"]))

    def _resuming(self, route: str, body: dict[str, Any]) -> Iterator[Piece]:
        """A connection with TLS ends with its router, and a proxy may drop any.

        A routed worker is never asked twice, since it would begin its answer again.
        """
        received: list[int] = []
        give_up_at = None
        while True:
            try:
                for choice in self._choices(route, body | ({"resume_token_ids": [received]} if received else {})):
                    if choice.get("token_ids"):
                        received += choice["token_ids"]
                        give_up_at = None
                    yield _piece(choice)
                return
            except Unreachable:
                if self._is_a_worker:
                    raise
                if not give_up_at and not received:  # Later on, a note would stand in the middle of the answer.
                    print_note(f"(the server does not answer; trying again for {_RECONNECT_SECONDS:g} s)")
                give_up_at = give_up_at or time.monotonic() + _RECONNECT_SECONDS
                if time.monotonic() > give_up_at:
                    raise
                time.sleep(_RECONNECT_PAUSE)

    def _choices(self, route: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """It reads past the last one, so that the server counts the request as finished."""
        is_finished = False
        try:
            for event in self._server.events(route, body):
                if error := event.get("error"):  # A routed worker's may be plain text.
                    raise AnswerError(error.get("message", error) if isinstance(error, dict) else error)
                for choice in event.get("choices", []):
                    is_finished |= bool(choice.get("finish_reason"))
                    yield choice
        except Unreachable:
            if not is_finished:
                raise
        if not is_finished:
            raise Unreachable(f"the connection to {self._server.url} ended before the answer did")


def _piece(choice: dict[str, Any]) -> Piece:
    delta = choice.get("delta", {})
    text = choice.get("text") or delta.get("content") or ""
    reasoning = delta.get("reasoning") or delta.get("reasoning_content") or ""
    return Piece(text, reasoning, choice.get("finish_reason"))


@contextmanager
def _as_answer_error() -> Iterator[None]:
    try:
        yield
    except Refused as error:
        raise AnswerError(error, is_users_mistake=error.status in _USERS_MISTAKES) from None
