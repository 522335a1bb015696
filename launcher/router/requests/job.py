"""A live request: the journal from which it can be submitted again, and the text that its client has yet to read."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from itertools import count
from typing import NamedTuple

from launcher.router.requests.constraints import offered_tools
from launcher.router.requests.errors import RequestError
from launcher.router.requests.request import Chat, Encoded, Parameters, Request
from launcher.router.requests.served_model import Generation
from launcher.text.stream import Detokenizer, StopFilter
from shard_proto.v1.engine_pb2 import Sampling, Submit, Token
from shard_proto.v1.inference_pb2 import TokenLogprobs

_numbers = count(1)


class Piece(NamedTuple):
    """One token, and the text that it released."""

    token: int
    text: str
    logprobs: TokenLogprobs | None
    finish_reason: str  # "stop" or "length" on the last


class Job:
    def __init__(
        self, request: Request, prompt: Encoded, sampling: Sampling, generation: Generation, news: asyncio.Event
    ) -> None:
        """`news` is shared by the jobs of one client's call."""
        self.number, self.request, self.sampling = next(_numbers), request, sampling
        self.prompt, self.crops = prompt
        self.image_bytes = sum(3 * crop.width * crop.height for crop in self.crops)
        self.generation, self.codec, self.news = generation, generation.codec, news
        # Without a seed of the server's choosing, so that it is the same when a client sends the request again.
        asked = request.parameters.model_dump_json(include=set(Parameters.model_fields))
        self.fingerprint = hash(
            (*self.prompt, *(crop.key for crop in self.crops), asked, sampling.grammar, sampling.score_prompt)
        )
        self.generated: list[int] = []
        self.prompt_logprobs: Sequence[TokenLogprobs] = ()
        self.submitted_at: list[float] = []  # by attempt
        self.began = self.first_token_at = self.last_token_at = time.monotonic()
        self.over = False
        is_chat = isinstance(request.prompt, Chat)
        ends = generation.plan.model.chat_stops if is_chat and not request.parameters.ignore_eos else ()
        markers = self.codec.dialect.markers & self.codec.added.keys() if offered_tools(request) else ()
        # A grammar has seen the first token's leading space, so it must stay.
        continues = not is_chat or request.format is not None
        self._text = Detokenizer(
            self.codec, continues_text=continues, shown={self.codec.added[each] for each in markers}
        )
        self._stops = StopFilter([*request.parameters.stop, *ends], cuts=not request.keeps_stop)
        self._unread: list[Piece] = []  # at most max_tokens, however slow the client
        self._error: RequestError | None = None

    @property
    def attempt(self) -> int:
        return len(self.submitted_at)

    @property
    def met_stop_string(self) -> bool:
        return self._stops.stopped

    def next_attempt(self) -> Submit:
        self.submitted_at.append(time.monotonic())
        return Submit(
            request=self.number,
            attempt=self.attempt,
            prompt=self.prompt,
            generated=self.generated,
            sampling=self.sampling,
            crops=self.crops,
        )

    def accept(self, token: Token) -> None:
        if not self.generated:
            self.first_token_at, self.prompt_logprobs = time.monotonic(), token.prompt_logprobs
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
        self.news.set()

    def fail(self, error: RequestError) -> None:
        self._error, self.over = error, True
        self.news.set()

    def take(self) -> list[Piece]:
        """The unread pieces. An error comes after them."""
        if self._error and not self._unread:
            raise self._error
        if self._error:
            self.news.set()
        pieces, self._unread = self._unread, []
        return pieces


async def follow(jobs: Sequence[Job]) -> AsyncIterator[dict[Job, list[Piece]]]:
    """New pieces, until all the jobs have finished. If there are none, it is time for a keep-alive."""
    live, news = list(jobs), jobs[0].news
    while live:
        await news.wait()
        news.clear()
        found = {job: pieces for job in live if (pieces := job.take())}
        live = [job for job in live if job not in found or not found[job][-1].finish_reason]
        yield found


async def collect(jobs: Sequence[Job]) -> dict[Job, list[Piece]]:
    whole: dict[Job, list[Piece]] = {job: [] for job in jobs}
    async for found in follow(jobs):
        for job, pieces in found.items():
            whole[job] += pieces
    return whole
