"""A live request: the journal from which it can be submitted again, and the text that its client has yet to read."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from itertools import count
from typing import NamedTuple

from launcher.router.requests.errors import RequestError
from launcher.router.requests.request import Chat, Encoded, Parameters, Request
from launcher.router.requests.served_model import ServedModel
from launcher.text.stream import Detokenizer, StopFilter
from shard_proto.v1.engine_pb2 import Sampling, Submit, Token
from shard_proto.v1.inference_pb2 import TokenLogprobs

_BYTES_PER_PIXEL = 3
_job_numbers = count(1)


class OutputToken(NamedTuple):
    """One generated token, with the text that became certain through it. That may be none, or earlier tokens' too."""

    id: int
    text: str
    logprobs: TokenLogprobs | None
    finish_reason: str  # "stop" or "length" on the last token, and "" before


class Job:
    """The dispatcher writes to it with `next_attempt`, `accept` and `fail`. Protocols read it by `stream_tokens`."""

    def __init__(
        self, request: Request, prompt: Encoded, sampling: Sampling, model: ServedModel, wakeup: asyncio.Event
    ) -> None:
        # These never change. The seed in `sampling` is fixed too, so that every attempt draws the same tokens.
        self.number = next(_job_numbers)  # names the job to shards, and rises in order of arrival
        self.request = request
        self.prompt = prompt.tokens
        self.crops = prompt.crops
        self.sampling = sampling
        self.model = model
        self.codec = model.codec
        self.image_bytes = sum(_BYTES_PER_PIXEL * crop.width * crop.height for crop in self.crops)
        self.fingerprint = _fingerprint(request, prompt, sampling)

        # The journal. It only grows, and an index in it is a token's position, so the next token that the job may
        # take has the position len(generated). Prompt and journal are all that a shard needs to go on.
        self.generated: list[int] = []
        self.prompt_logprobs: Sequence[TokenLogprobs] = ()
        # Attempts are numbered from 1, and only tokens of the latest count. This has the start of each.
        self.submitted_at: list[float] = []
        # True from the last token or a failure on, for good. The client may still have tokens to read.
        self.over = False

        self.arrived_at = time.monotonic()
        self.first_token_at = self.arrived_at
        self.last_token_at = self.arrived_at

        # These see each token of the journal exactly once, so a new attempt does not disturb them.
        self._detokenizer = _detokenizer_for(request, model)
        self._stop_filter = _stop_filter_for(request, model)

        # The jobs of one call share this event. It is set whenever their reader has something to do.
        self.wakeup = wakeup
        self._unread: list[OutputToken] = []  # at most max_tokens, however slow the client
        self._error: RequestError | None = None

    @property
    def attempt(self) -> int:
        """The number of the latest attempt, or 0 before the first."""
        return len(self.submitted_at)

    @property
    def met_stop_string(self) -> bool:
        return self._stop_filter.stopped

    def next_attempt(self) -> Submit:
        """Starts an attempt that goes on from the journal. Whatever earlier attempts still send is stale."""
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
        """The caller has checked that the job is not over, and that the token's attempt and position are right."""
        if not self.generated:
            self.first_token_at = time.monotonic()
            self.prompt_logprobs = token.prompt_logprobs
        self.generated.append(token.id)

        finish_reason = token.finish_reason
        is_end_token = finish_reason == "stop"
        text = "" if is_end_token else self._detokenizer.push(token.id)
        if finish_reason:
            text += self._detokenizer.flush()

        if len(self.generated) >= self.sampling.min_tokens:
            text = self._stop_filter.push(text)
        if self._stop_filter.stopped:
            finish_reason = "stop"
        elif finish_reason:
            text += self._stop_filter.flush()

        logprobs = token.logprobs if token.HasField("logprobs") else None
        self._unread.append(OutputToken(token.id, text, logprobs, finish_reason))
        self.over = bool(finish_reason)
        self.wakeup.set()

    def fail(self, error: RequestError) -> None:
        self._error = error
        self.over = True
        self.wakeup.set()

    def take_unread(self) -> list[OutputToken]:
        """If the job has failed, the reader first gets the tokens that came before, and the error on its next call."""
        if self._error:
            if not self._unread:
                raise self._error
            self.wakeup.set()
        tokens = self._unread
        self._unread = []
        return tokens


def _fingerprint(request: Request, prompt: Encoded, sampling: Sampling) -> int:
    """The same when a client sends the request again, so it leaves out a seed of the server's choosing."""
    parameters = request.parameters.model_dump_json(include=set(Parameters.model_fields))
    image_keys = [crop.key for crop in prompt.crops]
    return hash((*prompt.tokens, *image_keys, parameters, sampling.grammar, sampling.score_prompt))


def _detokenizer_for(request: Request, model: ServedModel) -> Detokenizer:
    codec = model.codec
    call_markers: set[int] = set()
    if request.offered_tools:  # the call parser must see them, even if they are special tokens
        call_markers = {codec.added_tokens[text] for text in codec.dialect.markers if text in codec.added_tokens}
    is_chat = isinstance(request.prompt, Chat)
    has_format = request.format is not None  # its grammar has seen the first token's leading space, which must stay
    return Detokenizer(codec, continues_text=has_format or not is_chat, shown=call_markers)


def _stop_filter_for(request: Request, model: ServedModel) -> StopFilter:
    stops = list(request.parameters.stop)
    if isinstance(request.prompt, Chat) and not request.parameters.ignore_eos:
        stops += model.plan.model.chat_stops
    return StopFilter(stops, cuts=not request.keeps_stop)


async def stream_tokens(jobs: Sequence[Job]) -> AsyncIterator[dict[Job, list[OutputToken]]]:
    """Yields the new tokens of one call's jobs until all have finished, and raises the error of one that fails.

    An empty dict means that the stream has been quiet, and should send a keep-alive.
    """
    wakeup = jobs[0].wakeup
    unfinished = list(jobs)
    while unfinished:
        await wakeup.wait()
        wakeup.clear()
        new_tokens = {}
        still_unfinished = []
        for job in unfinished:
            tokens = job.take_unread()
            if tokens:
                new_tokens[job] = tokens
            if not tokens or not tokens[-1].finish_reason:
                still_unfinished.append(job)
        unfinished = still_unfinished
        yield new_tokens


async def collect(jobs: Sequence[Job]) -> dict[Job, list[OutputToken]]:
    """Waits for all the tokens of one call's jobs."""
    all_tokens: dict[Job, list[OutputToken]] = {job: [] for job in jobs}
    async for new_tokens in stream_tokens(jobs):
        for job, tokens in new_tokens.items():
            all_tokens[job] += tokens
    return all_tokens
