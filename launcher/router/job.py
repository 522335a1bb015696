"""A live request: the journal from which it can be submitted again, and the text that its client has yet to read."""

import asyncio
import time
from typing import NamedTuple

from launcher.router.errors import RequestError
from launcher.router.generation import Generation
from launcher.router.request import Chat, Parameters, Request
from launcher.text.stream import Detokenizer, StopFilter
from shard_proto.v1.engine_pb2 import Sampling, Submit, Token
from shard_proto.v1.inference_pb2 import TokenLogprobs


class Piece(NamedTuple):
    """One token, and the text that it released."""

    token: int
    text: str
    logprobs: TokenLogprobs | None
    finish_reason: str  # "stop" or "length" on the last


class Job:
    def __init__(
        self, number: int, request: Request, prompt: list[int], sampling: Sampling, generation: Generation
    ) -> None:
        self.number, self.request, self.prompt, self.sampling, self.codec = (
            number,
            request,
            prompt,
            sampling,
            generation.codec,
        )
        # Without a seed of the server's choosing, so that it is the same when a client sends the request again.
        self.fingerprint = hash((*prompt, request.parameters.model_dump_json(include=set(Parameters.model_fields))))
        self.generated: list[int] = []
        self.attempt = 0
        self.began = self.last_token_at = time.monotonic()
        self.over = False
        is_chat = isinstance(request.prompt, Chat)
        ends = generation.plan.model.chat_stops if is_chat and not request.parameters.ignore_eos else ()
        self._text = Detokenizer(self.codec, continues_text=not is_chat)
        self._stops = StopFilter([*request.parameters.stop, *ends])
        self._unread: list[Piece] = []  # at most max_tokens, however slow the client
        self._error: RequestError | None = None
        self._reader: asyncio.Future[None] | None = None

    def next_attempt(self) -> Submit:
        self.attempt += 1
        return Submit(
            request=self.number,
            attempt=self.attempt,
            prompt=self.prompt,
            generated=self.generated,
            sampling=self.sampling,
        )

    def accept(self, token: Token) -> None:
        self.generated.append(token.id)
        reason = token.finish_reason
        text = "" if reason == "stop" else self._text.push(token.id)
        if reason:
            text += self._text.flush()
        if len(self.generated) >= self.sampling.min_tokens:
            text = self._stops.push(text)
        if self._stops.stopped:
            reason = "stop"
        elif reason:
            text += self._stops.flush()
        self._unread.append(Piece(token.id, text, token.logprobs if token.HasField("logprobs") else None, reason))
        self.over = bool(reason)
        self.wake()

    def fail(self, error: RequestError) -> None:
        self._error, self.over = error, True
        self.wake()

    def wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    async def read(self) -> list[Piece]:
        """The unread pieces, waiting for one if need be; none if `wake` came first. An error comes after them."""
        if not self._unread and not self.over:
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        if self._error and not self._unread:
            raise self._error
        pieces, self._unread = self._unread, []
        return pieces

    async def read_all(self) -> list[Piece]:
        pieces: list[Piece] = []
        while not (pieces and pieces[-1].finish_reason):
            pieces += await self.read()
        return pieces
