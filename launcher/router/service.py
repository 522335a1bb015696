"""What every protocol calls: admission, health, and a request's life from arrival to its end."""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from launcher.config import Config
from launcher.router.dispatch import Dispatcher
from launcher.router.errors import Kind, RequestError
from launcher.router.generation import Generation
from launcher.router.job import Job
from launcher.router.metrics import Metrics
from launcher.router.request import Request
from shard_proto.progress import Progress
from shard_proto.v1.control_pb2 import Report, View
from shard_proto.v1.inference_pb2 import Status

log = logging.getLogger(__name__)


class Service:
    def __init__(self, config: Config, progress: Progress, report: Callable[[Report], None]) -> None:
        self.config, self._progress = config, progress
        self.view = View(status=Status(state="starting"))
        self.loaded: Generation | None = None
        self.metrics = Metrics(lambda: self.view)
        self.drained = asyncio.Event()
        self._dispatcher = Dispatcher(config.supervisor.recovery_timeout, self.metrics, report)
        self._numbers = itertools.count(1)
        self._live = 0  # counted from arrival, before there is a job
        self._jobs: set[Job] = set()
        self.metrics.live.set_function(lambda: self._live)

    @property
    def generation(self) -> Generation:
        if self.loaded is None:
            raise self._unavailable()
        return self.loaded

    @property
    def healthy(self) -> bool:
        stopping = self.view.status.state in ("draining", "failed")
        return self._dispatcher.can_generate and self.view.has_served and not stopping

    @property
    def supervisor_silence(self) -> float:
        return time.monotonic() - self._progress.watched_at_ms / 1000

    def update(self, view: View) -> None:
        self.view = view
        self._dispatcher.update(view.routes, view.status.detail)
        if view.abort_reason:
            for job in self._jobs:
                if not job.over:
                    job.fail(RequestError(Kind.UNAVAILABLE, view.abort_reason))
        self._note_if_drained()

    def nudge_quiet_streams(self, seconds: float) -> None:
        """Lets those that have had no token for so long send a keep-alive."""
        for job in self._jobs:
            if time.monotonic() - job.last_token_at >= seconds:
                job.wake()

    @asynccontextmanager
    async def generate(self, request: Request) -> AsyncIterator[Job]:
        """Leaving the block, in any way, cancels what is left of the request."""
        outcome, reason, job = "cancelled", None, None
        self._live += 1
        try:
            job = await self._admit(request)
            yield job
            outcome = "finished" if job.over else outcome
        except RequestError as error:
            outcome, reason = error.kind.name.lower(), str(error)
            raise
        finally:
            self._live -= 1
            self.metrics.requests.labels(outcome).inc()
            if job:
                self._retire(job, outcome, reason)
            self._note_if_drained()

    async def _admit(self, request: Request) -> Job:
        began = time.monotonic()
        if not self.view.has_served or self.view.refuse_requests:
            raise self._unavailable()
        if self._live > (limit := self.config.server.max_queue):
            raise RequestError(Kind.OVERLOADED, f"the server is full: server.max_queue is {limit}; retry shortly")
        generation = self.generation
        generation.check_name(request.model)
        prompt = await generation.tokenize(request.prompt)
        if self.view.abort_reason:
            raise self._unavailable()
        job = Job(next(self._numbers), request, prompt, generation.sampling(request, len(prompt)), generation)
        job.began = job.last_token_at = began
        self.metrics.prompt_tokens.inc(len(prompt))
        self._jobs.add(job)
        self._dispatcher.submit(job)
        return job

    def _retire(self, job: Job, outcome: str, error: str | None) -> None:
        self._jobs.remove(job)
        self._dispatcher.withdraw(job)
        seconds = job.last_token_at - job.began
        if outcome == "finished":
            self.metrics.duration.observe(seconds)
        counts = {"prompt_tokens": len(job.prompt), "completion_tokens": len(job.generated), "attempts": job.attempt}
        fields = {"request_id": job.request.id, **counts, "seconds": round(seconds, 3)}
        if error:
            log.warning("request failed", extra={**fields, "error": error})
        else:
            log.info(f"request {outcome}", extra=fields)

    def _unavailable(self) -> RequestError:
        status = self.view.status
        return RequestError(
            Kind.UNAVAILABLE, f"not accepting requests ({status.state}): {status.detail}".removesuffix(": ")
        )

    def _note_if_drained(self) -> None:
        if self.view.abort_reason or (self.view.refuse_requests and not self._live):
            self.drained.set()
