"""A live call: it feeds its inputs to the dispatcher, and gives out their vectors as they come."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable

from launcher.router.answers.job import job_numbers
from launcher.router.pooling.preparation import PreparedInputs
from launcher.router.pooling.results import score_of
from launcher.router.replicas.dispatcher import Dispatcher
from launcher.router.replicas.input_job import InputJob
from launcher.router.requests.errors import ErrorKind, RequestError
from launcher.router.requests.served_model import ServedModel

# The calls to a model share this many inputs in each replica, which is two of its largest batches. The rest wait here,
# so what a crash or a client's leaving costs the dispatcher does not grow with the calls.
_INPUTS_IN_A_REPLICA = 512
_FEWEST_INPUTS_OF_A_CALL = 8
_TURN_SECONDS = 0.002  # then others get a turn on the event loop


class PoolingCall:
    def __init__(
        self,
        inputs: PreparedInputs,
        priority: int,
        model: ServedModel,
        dispatcher: Dispatcher,
        count_calls: Callable[[], int],
    ) -> None:
        """`count_calls` tells how many calls the model has, with this one."""
        self.number = next(job_numbers)
        self.inputs = inputs
        self.priority = priority
        self.model = model
        self.attempts = 1  # of the input that needed most
        self.is_complete = False
        self._dispatcher = dispatcher
        self._count_calls = count_calls
        self._unsent = deque(inputs.order)
        self._jobs: set[InputJob] = set()  # those that the dispatcher has
        self._unread: deque[tuple[int, bytes]] = deque()
        self._error: RequestError | None = None
        self._wakeup = asyncio.Event()

    async def vectors(self) -> AsyncIterator[tuple[int, bytes]]:
        """Each input's index and vector, in any order. After `move_to`, all of them come again.

        What the reader does with one counts towards this call's turn on the event loop.
        """
        turn_began = time.monotonic()
        while self._error is None and (self._unsent or self._jobs or self._unread):
            if time.monotonic() - turn_began > _TURN_SECONDS:
                await asyncio.sleep(0)
                turn_began = time.monotonic()
            elif self._unsent and len(self._jobs) < self._most_jobs():
                self._submit(self._unsent.popleft())
            elif self._unread:
                yield self._unread.popleft()
            else:
                self._wakeup.clear()
                await self._wakeup.wait()
                turn_began = time.monotonic()
        if self._error:
            raise self._error
        self.is_complete = True

    async def scores(self) -> list[float]:
        """A reranker's, in the order of the request."""
        scores = [0.0] * len(self.inputs.submits)
        async for index, pooled in self.vectors():
            scores[index] = score_of(pooled)
        return scores

    def move_to(self, model: ServedModel) -> None:
        """Begins again, so that no answer mixes the vectors of two models."""
        self.withdraw()
        self.model = model
        self._unsent = deque(self.inputs.order)
        self._unread.clear()
        self._wakeup.set()

    def fail(self, error: RequestError) -> None:
        self._error = self._error or error
        self._wakeup.set()

    def withdraw(self) -> None:
        for job in self._jobs:
            self.attempts = max(self.attempts, job.attempt)
            self._dispatcher.withdraw(job)
        self._jobs.clear()

    def on_vector(self, job: InputJob, vector: bytes) -> None:
        self.attempts = max(self.attempts, job.attempt)
        self._jobs.remove(job)
        self._unread.append((job.index, vector))
        self._wakeup.set()

    def on_failure(self, job: InputJob, error: RequestError) -> None:
        self.fail(about_input(self.inputs, job.index, error))

    def _most_jobs(self) -> int:
        in_all = _INPUTS_IN_A_REPLICA * max(self._dispatcher.count_replicas(self.model.generation), 1)
        return max(in_all // self._count_calls(), _FEWEST_INPUTS_OF_A_CALL)

    def _submit(self, index: int) -> None:
        inputs = self.inputs
        job = InputJob(self, index, inputs.submits[index], inputs.fingerprints[index], self.model.generation)
        self._jobs.add(job)
        self._dispatcher.submit(job)


def about_input(inputs: PreparedInputs, index: int, error: RequestError) -> RequestError:
    """Names the input, unless the server would have failed any."""
    if error.kind is ErrorKind.UNAVAILABLE:
        return error
    field = f"{inputs.field}.{index}"
    return RequestError(error.kind, f"{field}: {error}", field)
