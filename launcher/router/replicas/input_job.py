"""One input of a call that embeds or reranks, as the dispatcher sees it."""

from collections.abc import Sequence
from typing import Protocol

from launcher.router.answers.job import Job, job_numbers
from launcher.router.requests.errors import RequestError
from shard_proto.v1.engine_pb2 import Submit, Token


class InputOwner(Protocol):
    """The call. The dispatcher is in the middle of its work when it calls these, so they must not call it back."""

    number: int
    priority: int

    def on_vector(self, job: "InputJob", vector: bytes) -> None: ...
    def on_failure(self, job: "InputJob", error: RequestError) -> None: ...


class InputJob:
    """It has what the dispatcher uses of a `Job`, and is over with its one token."""

    generated: Sequence[int] = ()

    def __init__(self, owner: InputOwner, index: int, submit: bytes, fingerprint: int, generation: int) -> None:
        self.number = next(job_numbers)
        self.owner = owner
        self.priority = owner.priority
        self.index = index  # in the request
        self.fingerprint = fingerprint
        self.generation = generation
        self.attempt = 0
        self.over = False
        self._submit = submit

    def next_attempt(self) -> Submit:
        self.attempt += 1
        submit = Submit(request=self.number, call=self.owner.number, attempt=self.attempt, priority=self.priority)
        submit.MergeFromString(self._submit)
        return submit

    def accept(self, token: Token) -> None:
        self.over = True
        self.owner.on_vector(self, token.pooled)

    def fail(self, error: RequestError) -> None:
        self.over = True
        self.owner.on_failure(self, error)


AnyJob = Job | InputJob


def count_requests(jobs: Sequence[AnyJob]) -> int:
    """As the metrics count them: each choice of an answer is one, and all inputs of a call are one."""
    return len({job.owner.number if isinstance(job, InputJob) else job.number for job in jobs})
