"""One choice of a live call, as the dispatcher sees it: all that a shard needs to go on with it."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Sequence
from itertools import count

from launcher.router.answers.choice import ChoiceDecoder
from launcher.router.answers.events import Delta
from launcher.router.answers.record import encode_entry
from launcher.router.counters import Cell
from launcher.router.requests.errors import ErrorKind, RequestError
from launcher.router.requests.prepared import PreparedCall
from launcher.text.codec import Codec
from shard_proto.v1.engine_pb2 import Submit, Token
from shard_proto.v1.inference_pb2 import TokenLogprobs

log = logging.getLogger(__name__)
job_numbers = count(1)  # also of calls


class Inbox:
    """What the jobs of one call have for its reader."""

    def __init__(self, key_tokens: Cell) -> None:
        self.key_tokens = key_tokens
        self.call_number = next(job_numbers)
        self.unread: deque[tuple[Delta, bytes]] = deque()  # each with its entry for the record
        self.error: RequestError | None = None  # the first of any job
        self.wakeup = asyncio.Event()  # set whenever the reader has something to do


class Job:
    """The dispatcher writes to it with `next_attempt`, `accept` and `fail`."""

    def __init__(self, call: PreparedCall, index: int, codec: Codec, inbox: Inbox, arrived_at: float) -> None:
        self.number = next(job_numbers)  # names the job to shards, and rises in order of arrival
        self.generation = call.generation
        self.priority = call.priority or 0
        self.prompt = call.choices[index].prompt
        self.fingerprint = call.choices[index].fingerprint
        self._call = call
        self._index = index
        self._inbox = inbox
        self._decoder = ChoiceDecoder(call, index, codec)

        # It only grows, and an index in it is a token's position, so the next token that the job may take has the
        # position len(generated). With the prompt, it is all that a shard needs to go on.
        self.generated: list[int] = []
        self.prompt_logprobs: Sequence[TokenLogprobs] = ()
        self.cached_tokens = 0  # of the prompt, in the attempt that gave the first token
        # Attempts are numbered from 1, and only tokens of the latest count.
        self.attempt = 0
        self.submitted_at: list[float] = []
        # True from the last token or a failure on, for good. The client may still have tokens to read.
        self.over = False

        self.first_token_at = arrived_at
        self.last_token_at = arrived_at

    def next_attempt(self) -> Submit:
        """Starts an attempt that goes on from the tokens so far. Whatever earlier attempts still send is stale."""
        self.attempt += 1
        self.submitted_at.append(time.monotonic())
        submit = Submit(
            request=self.number,
            call=self._inbox.call_number,
            choices=len(self._call.choices),
            attempt=self.attempt,
            priority=self.priority,
            generated=self.generated,
            sampling=self._call.sampling,
        )
        submit.MergeFrom(self.prompt.submit)
        submit.sampling.seed = self._call.choices[self._index].seed  # fixed, so every attempt draws the same tokens
        submit.sampling.max_tokens = self.prompt.max_tokens
        return submit

    def accept(self, token: Token) -> None:
        """The caller has checked that the job is not over, and that the token's attempt and position are right."""
        try:
            delta = self.decode(token)
        except Exception:  # it would happen again in the next router, so it must not end this one
            log.exception("a token could not be decoded", extra={"request_id": self._call.id})
            self.fail(RequestError(ErrorKind.FAILED, "the server failed to decode this answer; its log says why"))
            return
        self._inbox.key_tokens.add()
        self._inbox.unread.append((delta, encode_entry(self._index, token)))
        self._inbox.wakeup.set()

    def decode(self, token: Token) -> Delta:
        """Adds a token. By itself, this is for one that is replayed."""
        if not self.generated:
            self.first_token_at = time.monotonic()
            self.cached_tokens = token.cached_tokens
            if self._call.sampling.score_prompt:
                self.prompt_logprobs = token.prompt_logprobs
        delta = self._decoder.push(token)
        self.generated.append(delta.token)
        self.over = delta.finish is not None
        return delta

    def fail(self, error: RequestError) -> None:
        if self.over:
            return
        self.over = True
        self._inbox.error = self._inbox.error or error
        self._inbox.wakeup.set()
