"""The answers that are being generated or read: the memory that they hold, and the account of each one's end."""

import time
from collections.abc import Iterator

from launcher.config.schema import ServerConfig
from launcher.router.answers.answer import Answer
from launcher.router.intake.visit import Visit
from launcher.router.replicas.dispatcher import Dispatcher
from launcher.router.requests.errors import ErrorKind, Limit, RequestError, invalid, overloaded
from launcher.router.requests.memory import RequestMemory
from launcher.router.requests.prepared import PreparedCall
from launcher.router.requests.request import Caller
from launcher.router.requests.served_model import ServedModel
from launcher.router.tracing import Tracing

_KEEP_ALIVE_SECONDS = 2.0
_LARGE_ANSWER = 1 / 64  # of the router's memory for requests


class LiveAnswers:
    def __init__(self, dispatcher: Dispatcher, memory: RequestMemory, tracing: Tracing) -> None:
        self._dispatcher = dispatcher
        self._memory = memory
        self._tracing = tracing
        self._answers: set[Answer] = set()  # including those that are over and still being read

    @property
    def models_in_use(self) -> Iterator[ServedModel]:
        return (answer.model for answer in self._answers if not answer.is_over)

    def check_room_for_images(self, call: PreparedCall, limits: ServerConfig) -> None:
        """Router and shard each hold a job's pixels until it ends. One job alone is bounded by the context."""
        limit = limits.max_image_queue_bytes
        if len(call.choices) > 1 and call.image_bytes > limit:
            problem = f"{len(call.choices)} copies of these images are more than {Limit.IMAGE_QUEUE} ({limit})"
            raise invalid("n", problem)
        live_bytes = sum(answer.call.image_bytes for answer in self._answers)
        if live_bytes and live_bytes + call.image_bytes > limit:
            raise overloaded(Limit.IMAGE_QUEUE, limit)

    def add(self, answer: Answer) -> None:
        self._answers.add(answer)

    def sweep(self) -> None:
        """Wakes the quiet ones, so that they send a keep-alive, and measures all."""
        quiet_since = time.monotonic() - _KEEP_ALIVE_SECONDS
        for answer in self._answers:
            if all(job.last_token_at <= quiet_since for job in answer.jobs):
                answer.wake()
        self._memory.in_answers = sum(answer.size for answer in self._answers)
        if self._memory.used > self._memory.share:
            self._fail_largest()

    def end(self, answer: Answer, visit: Visit, caller: Caller, error: RequestError | None, takeovers: int) -> None:
        """Frees what each job holds, and gives it its duration, its trace and its line in the log."""
        self._answers.remove(answer)
        outcome = visit.outcome(error)
        for job in answer.jobs:
            self._dispatcher.withdraw(job)
            fields: dict[str, object] = {"request_id": answer.call.id, "model": answer.call.model_name}
            fields |= caller.log_fields
            if trace_id := self._tracing.record(answer, job, caller, outcome):
                fields["trace_id"] = trace_id
            fields["prompt_tokens"] = len(job.prompt.tokens)
            fields["completion_tokens"] = len(job.generated)
            fields["attempts"] = job.attempt + takeovers
            visit.note_end(error, job.last_token_at - answer.arrived_at, fields)

    def _fail_largest(self) -> None:
        """Only if it has much more than an even share, so that nobody loses an ordinary answer to a large neighbour."""
        growing = [answer for answer in self._answers if not answer.is_over]
        largest = max(growing, key=lambda answer: answer.size, default=None)
        if largest and largest.size > self._memory.share * _LARGE_ANSWER:
            problem = f"this answer has outgrown its part of {Limit.REQUEST_MEMORY} ({self._memory.bound})"
            message = f"{problem}; stream it, or ask for fewer choices or logprobs"
            largest.fail(RequestError(ErrorKind.TOO_LARGE, message, limit=Limit.REQUEST_MEMORY))
