"""What every protocol calls: a request's life from its arrival to its end, and the server's health."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager

from launcher.config import Config
from launcher.router.generations import LoadedGenerations
from launcher.router.metrics import Metrics
from launcher.router.replicas.dispatcher import Dispatcher
from launcher.router.replicas.link import LinkFactory
from launcher.router.requests.constraints import grammar_for
from launcher.router.requests.errors import ErrorKind, RequestError, invalid, overloaded
from launcher.router.requests.job import Job
from launcher.router.requests.request import Caller, Request
from launcher.router.requests.served_model import ServedModel
from launcher.router.tracing import Tracing
from shard_proto.progress import Progress
from shard_proto.v1.control_pb2 import Report, View
from shard_proto.v1.inference_pb2 import Status

log = logging.getLogger(__name__)


class InferenceService:
    def __init__(
        self, config: Config, progress: Progress, report: Callable[[Report], None], new_link: LinkFactory
    ) -> None:
        # Both are replaced as the supervisor sends new ones, so read them anew after every await.
        self.config = config
        self.view = View(status=Status(state="starting"))

        self.metrics = Metrics(lambda: self.view, local=config.has_local_shards)
        self.tracing = Tracing()
        self.generations = LoadedGenerations(self._new_dispatcher, report)
        self.drained = asyncio.Event()  # set when the router should exit
        self._progress = progress
        self._report = report
        self._new_link = new_link

        # Requests inside `generate`. They count from their arrival, before they are jobs, so that server.max_queue
        # also bounds those that are being tokenized or wait for the intake.
        self._live_requests = 0
        # The jobs inside `generate`, including those that are over and still being read.
        self._jobs: set[Job] = set()

        self.metrics.live.set_function(lambda: self._live_requests)
        self.metrics.held.set_function(self.generations.count_held)

    def _new_dispatcher(self) -> Dispatcher:
        return Dispatcher(lambda: self.config, self._new_link, self.metrics, self._report)

    @property
    def model(self) -> ServedModel:
        """For questions about the model. During a reload a job may have another, which is `job.model`."""
        current = self.generations.current
        if current is None:
            raise self._unavailable()
        return current.model

    @property
    def healthy(self) -> bool:
        state = self.view.status.state
        if not self.config.model.id:
            return state == "ready"
        is_stopping = state in ("draining", "failed")
        return self.generations.can_generate and self.view.has_served and not is_stopping

    @property
    def supervisor_silence(self) -> float:
        """The seconds since the supervisor last looked at this process."""
        return time.monotonic() - self._progress.watched_at_ms / 1000

    def update(self, view: View) -> None:
        self.view = view
        self.generations.update(view)
        for job in self._jobs:
            if not job.over and not self._can_still_serve(job.model):
                reason = view.abort_reason or "the model that began this answer has failed and cannot return"
                job.fail(RequestError(ErrorKind.UNAVAILABLE, reason))
        self._note_if_drained()

    def wake_quiet_streams(self, seconds: float) -> None:
        """Lets the streams that have had no token for so long send a keep-alive."""
        for job in self._jobs:
            if time.monotonic() - job.last_token_at >= seconds:
                job.wakeup.set()

    @asynccontextmanager
    async def generate(self, requests: Sequence[Request], caller: Caller) -> AsyncIterator[list[Job]]:
        """Starts a job for each request of one call, or raises and starts none.

        The requests may differ only in prompt and seed. Leaving the block, in any way, cancels what is left of them.
        """
        outcome = "cancelled"
        error_message = None
        jobs: list[Job] = []
        self._live_requests += len(requests)
        try:
            with ExitStack() as withdrawals:
                await self._start_jobs(requests, jobs, withdrawals)
                yield jobs
            if all(job.over for job in jobs):
                outcome = "finished"
        except RequestError as error:
            outcome = error.kind.label
            error_message = str(error)
            raise
        finally:
            self._live_requests -= len(requests)
            self.metrics.requests.labels(outcome).inc(len(requests))
            for job in jobs:
                self._jobs.remove(job)
                self._record(job, caller, outcome, error_message)
            self._note_if_drained()

    async def _start_jobs(self, requests: Sequence[Request], started: list[Job], withdrawals: ExitStack) -> None:
        """Adds each job to `started` and `withdrawals` as it starts, so that no error can leave one behind."""
        arrived_at = time.monotonic()
        self._check_accepting(len(requests))
        async with self.generations.intake(self.config.supervisor.recovery_timeout) as generation:
            if generation is None:
                raise self._unavailable()
            jobs = await self._prepare_jobs(requests, generation.model)
            # Nothing is awaited from here on, so the checks still hold when the jobs are submitted.
            if not self._can_still_serve(generation.model):
                raise self._unavailable()
            self._check_room_for_images(jobs)
            for job in jobs:
                job.arrived_at = arrived_at
                job.last_token_at = arrived_at
                self.metrics.prompt_tokens.inc(len(job.prompt))
                self._jobs.add(job)
                started.append(job)
                withdrawals.callback(generation.dispatcher.withdraw, job)
                generation.dispatcher.submit(job)

    def _check_accepting(self, choices: int) -> None:
        if not self.view.has_served or self.view.refuse_requests or not self.config.model.id:
            raise self._unavailable()
        max_queue = self.config.server.max_queue
        if choices > max_queue:
            raise invalid("n", f"{choices} choices are more than server.max_queue ({max_queue})")
        if self._live_requests > max_queue:  # the new ones are counted already
            raise overloaded("server.max_queue", max_queue)

    async def _prepare_jobs(self, requests: Sequence[Request], model: ServedModel) -> list[Job]:
        model.check_name(requests[0].model)
        grammar = await grammar_for(requests[0], model.codec, has_end_token=bool(model.plan.model.stop_token_ids))
        wakeup = asyncio.Event()
        jobs: list[Job] = []
        for request in requests:
            is_new_prompt = not jobs or jobs[-1].request.prompt is not request.prompt
            if is_new_prompt:
                prompt = await model.encode(request.prompt, self.config.server, request.truncate)
            sampling = model.sampling(request, len(prompt.tokens), grammar, self.config.server)
            jobs.append(Job(request, prompt, sampling, model, wakeup))
        return jobs

    def _can_still_serve(self, model: ServedModel) -> bool:
        return not self.view.abort_reason and model.generation in self.view.generations

    def _check_room_for_images(self, jobs: Sequence[Job]) -> None:
        """Router and shard each hold a job's pixels until it ends. One job alone is bounded by the context."""
        new_bytes = sum(job.image_bytes for job in jobs)
        if not new_bytes:
            return
        limit = self.config.server.max_image_queue_bytes
        if len(jobs) > 1 and new_bytes > limit:
            problem = f"{len(jobs)} copies of these images are more than server.max_image_queue_bytes ({limit})"
            raise invalid("n", problem)
        live_bytes = sum(job.image_bytes for job in self._jobs)
        if live_bytes and live_bytes + new_bytes > limit:
            raise overloaded("server.max_image_queue_bytes", limit)

    def _record(self, job: Job, caller: Caller, outcome: str, error_message: str | None) -> None:
        """Gives a job that has ended its duration, its trace and its line in the log."""
        seconds = job.last_token_at - job.arrived_at
        if outcome == "finished":
            self.metrics.duration.observe(seconds)
        fields: dict[str, object] = {"request_id": job.request.id}
        if caller.request_id:
            fields["client_request_id"] = caller.request_id
        if trace_id := self.tracing.record(job, caller, outcome):
            fields["trace_id"] = trace_id
        fields["prompt_tokens"] = len(job.prompt)
        fields["completion_tokens"] = len(job.generated)
        fields["attempts"] = job.attempt
        fields["seconds"] = round(seconds, 3)
        if error_message:
            log.warning("request failed", extra={**fields, "error": error_message})
        else:
            log.info(f"request {outcome}", extra=fields)

    def _unavailable(self) -> RequestError:
        if not self.config.model.id:
            return RequestError(ErrorKind.NOT_FOUND, "this server has no [model]; it only supervises workers")
        status = self.view.status
        message = f"not accepting requests ({status.state})"
        if status.detail:
            message += f": {status.detail}"
        return RequestError(ErrorKind.UNAVAILABLE, message)

    def _note_if_drained(self) -> None:
        # While workers remain the router stays, to answer probes.
        is_idle = not self._live_requests and not self.view.workers_remain
        if self.view.abort_reason or (self.view.refuse_requests and is_idle):
            self.drained.set()
