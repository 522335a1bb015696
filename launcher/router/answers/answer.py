"""A live call, and the one stream of events that its client reads."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from itertools import chain, islice, repeat

from launcher.router.answers.events import Delta, Event, PromptToken, Usage
from launcher.router.answers.job import Inbox, Job
from launcher.router.answers.record import Begun, Record, decode_entries
from launcher.router.counters import Cell
from launcher.router.requests.errors import RequestError
from launcher.router.requests.served_model import ServedModel
from shard_proto.v1.engine_pb2 import Token

_EVENTS_AT_ONCE = 256  # after so many, others get a turn on the event loop
_BYTES_PER_UNREAD_TOKEN = 500
_BYTES_PER_ALTERNATIVE = 30
_COPIES_OF_A_WHOLE_ANSWER = 4  # at the moment when it is sent


class Answer:
    def __init__(
        self, begun: Begun, model: ServedModel, record: Record, submit: Callable[[Job], None], key_tokens: Cell
    ) -> None:
        """`key_tokens` counts the tokens that are generated for its key."""
        self._begun = begun
        self.call = begun.call
        self.arrived_at = begun.arrived_at
        self.prepared_at = time.monotonic()
        self.model = model
        self.codec = model.codec
        self.spelled_size: Callable[[], int] = lambda: 0  # what a protocol holds of an answer that it sends whole
        self._record = record
        self._submit = submit
        self._inbox = Inbox(key_tokens)
        indexes = range(len(self.call.choices))
        self.jobs = [Job(self.call, index, self.codec, self._inbox, self.arrived_at) for index in indexes]
        self._unfinished = len(self.jobs)  # as far as the reader has come
        self._completion_tokens = 0
        self._reasoning_tokens = 0
        self._yet_to_score = set(indexes) if self.call.sampling.score_prompt else set()

    @property
    def has_begun(self) -> bool:
        return any(self._record.batches) or any(job.generated for job in self.jobs)

    @property
    def is_over(self) -> bool:
        """Whether it needs no replica any more, however slowly its client reads."""
        return all(job.over for job in self.jobs)

    @property
    def is_complete(self) -> bool:
        return not self._unfinished

    @property
    def size(self) -> int:
        """About how many bytes its tokens take."""
        per_token = _BYTES_PER_UNREAD_TOKEN + self.call.sampling.logprobs * _BYTES_PER_ALTERNATIVE
        scores = sum(len(job.prompt_logprobs) for job in self.jobs)
        whole = self.spelled_size() * _COPIES_OF_A_WHOLE_ANSWER
        return self._record.size + whole + (len(self._inbox.unread) + scores) * per_token

    @property
    def cached_tokens(self) -> int:
        """Like the prompt tokens, they count once for each prompt. They are known from its first token on."""
        choices_per_prompt = len(self.jobs) // len(self.call.prompts)
        return sum(job.cached_tokens for job in self.jobs[::choices_per_prompt])

    def wake(self) -> None:
        self._inbox.wakeup.set()

    def move_to(self, model: ServedModel) -> None:
        """Before its first token, to a model that reads prompts alike."""
        self.model = model
        self._record.add_begun(self._begun._replace(call=self.call._replace(generation=model.generation)))
        for job in self.jobs:
            job.generation = model.generation

    def fail(self, error: RequestError) -> None:
        for job in self.jobs:
            job.fail(error)

    async def seen_events(self) -> AsyncIterator[Event]:
        """Those that a client which resumes a stream has already. They must be read first, and not sent."""
        for job, choice in zip(self.jobs, self.call.choices, strict=True):
            for token in self._as_tokens(choice.resumed, job.prompt.max_tokens):
                if job.over:
                    break
                async for events in self._with_scored_prompts([job.decode(token)]):
                    for event in events:
                        yield event
                if self._completion_tokens % _EVENTS_AT_ONCE == 0:
                    await asyncio.sleep(0)

    async def batches(self) -> AsyncIterator[Sequence[Event]]:
        """Yields the events until `Usage`, and raises the error of a choice that fails.

        An empty batch means that the stream has been quiet, and should send a keep-alive. The record's batches come
        first, just as they came to the router that made it.
        """
        for entries in self._record.batches:
            deltas = [self.jobs[choice].decode(token) for choice, token in decode_entries(entries)]
            async for events in self._with_scored_prompts(deltas):
                yield events
            await asyncio.sleep(0)
        for job in self.jobs:
            if not job.over:
                self._submit(job)

        inbox = self._inbox
        while self._unfinished:
            await inbox.wakeup.wait()
            inbox.wakeup.clear()
            if inbox.error and not inbox.unread:
                raise inbox.error
            deltas = self._take_unread()
            if self._yet_to_score:
                async for events in self._with_scored_prompts(deltas):
                    yield events
            else:
                self._count(deltas)
                yield deltas
            if inbox.unread or inbox.error:
                inbox.wakeup.set()
                await asyncio.sleep(0)
        yield [Usage(self.call.prompt_tokens, self._completion_tokens, self.cached_tokens, self._reasoning_tokens)]

    def _take_unread(self) -> list[Delta]:
        unread = self._inbox.unread
        deltas: list[Delta] = []
        entries = []
        while unread and len(deltas) < _EVENTS_AT_ONCE:
            delta, entry = unread.popleft()
            deltas.append(delta)
            entries.append(entry)
        self._record.add_batch(b"".join(entries))
        return deltas

    def _count(self, deltas: Sequence[Delta]) -> None:
        self._completion_tokens += len(deltas)
        for delta in deltas:
            self._reasoning_tokens += delta.is_reasoning
            if delta.finish:
                self._unfinished -= 1

    async def _with_scored_prompts(self, deltas: Sequence[Delta]) -> AsyncIterator[Sequence[Event]]:
        """Yields the deltas, after the prompt of each choice that they begin."""
        for delta in deltas:
            if delta.choice in self._yet_to_score:
                self._yet_to_score.remove(delta.choice)
                scored = self._scored_prompt(delta.choice)
                while events := list(islice(scored, _EVENTS_AT_ONCE)):
                    yield events
                    await asyncio.sleep(0)
        self._count(deltas)
        yield deltas

    def _scored_prompt(self, choice: int) -> Iterator[PromptToken]:
        job = self.jobs[choice]
        scores = chain([None], job.prompt_logprobs, repeat(None))  # a client that resumes brings none
        for token, logprobs in zip(job.prompt.tokens, scores, strict=False):
            yield PromptToken(choice, token, logprobs)
        job.prompt_logprobs = ()

    def _as_tokens(self, token_ids: Sequence[int], max_tokens: int) -> Iterator[Token]:
        """As a shard would have sent them."""
        for count, token_id in enumerate(token_ids, 1):
            token = Token(id=token_id)
            if token_id in self.call.sampling.stop_token_ids:
                token.finish_reason = "stop"
            elif count >= max_tokens:
                token.finish_reason = "length"
            yield token
