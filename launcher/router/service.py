"""What every protocol calls: admission, health, and a request's life from arrival to its end."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager

from launcher.config import Config
from launcher.router.generations import Fleet
from launcher.router.metrics import Metrics
from launcher.router.requests.constraints import grammar_for
from launcher.router.requests.errors import Kind, RequestError, full, invalid
from launcher.router.requests.job import Job
from launcher.router.requests.request import Caller, Request
from launcher.router.requests.served_model import Generation
from launcher.router.tracing import Tracing
from shard_proto.progress import Progress
from shard_proto.v1.control_pb2 import Report, View
from shard_proto.v1.inference_pb2 import Status

log = logging.getLogger(__name__)


class Service:
    def __init__(
        self, config: Config, progress: Progress, report: Callable[[Report], None], link_secret: bytes
    ) -> None:
        self.config, self._progress = config, progress
        self.view = View(status=Status(state="starting"))
        self.metrics, self.tracing = Metrics(lambda: self.view, local=config.has_local_shards), Tracing()
        self.fleet = Fleet(self.metrics, report, lambda: self.config, link_secret)
        self.drained = asyncio.Event()
        self._live = 0  # counted from arrival, before there is a job
        self._jobs: set[Job] = set()
        self.metrics.live.set_function(lambda: self._live)

    @property
    def generation(self) -> Generation:
        """For questions about the model. A request gets its own from `generate`."""
        if self.view.status.generation not in self.fleet.loaded:
            raise self._unavailable()
        return self.fleet.loaded[self.view.status.generation]

    @property
    def healthy(self) -> bool:
        if not self.config.model.id:
            return self.view.status.state == "ready"
        stopping = self.view.status.state in ("draining", "failed")
        return self.fleet.can_generate and self.view.has_served and not stopping

    @property
    def supervisor_silence(self) -> float:
        return time.monotonic() - self._progress.watched_at_ms / 1000

    def update(self, view: View) -> None:
        self.view = view
        self.fleet.update(view)
        for job in self._jobs:
            if not job.over and (view.abort_reason or job.generation.number not in view.generations):
                reason = view.abort_reason or "the model that began this answer has failed and cannot return"
                job.fail(RequestError(Kind.UNAVAILABLE, reason))
        self._note_if_drained()

    def nudge_quiet_streams(self, seconds: float) -> None:
        """Lets those that have had no token for so long send a keep-alive."""
        for job in self._jobs:
            if time.monotonic() - job.last_token_at >= seconds:
                job.news.set()

    @asynccontextmanager
    async def generate(self, requests: Sequence[Request], caller: Caller) -> AsyncIterator[list[Job]]:
        """All are admitted, or none. Leaving the block, in any way, cancels what is left of them."""
        outcome, reason = "cancelled", None
        jobs: list[Job] = []
        self._live += len(requests)
        try:
            with ExitStack() as held:
                await self._admit(requests, jobs, held)
                yield jobs
            outcome = "finished" if all(job.over for job in jobs) else outcome
        except RequestError as error:
            outcome, reason = error.kind.name.lower(), str(error)
            raise
        finally:
            self._live -= len(requests)
            self.metrics.requests.labels(outcome).inc(len(requests))
            for job in jobs:
                self._retire(job, caller, outcome, reason)
            self._note_if_drained()

    async def _admit(self, requests: Sequence[Request], admitted: list[Job], held: ExitStack) -> None:
        began, limits = time.monotonic(), self.config.server
        if not self.view.has_served or self.view.refuse_requests or not self.config.model.id:
            raise self._unavailable()
        if len(requests) > limits.max_queue:
            raise invalid("n", f"{len(requests)} choices are more than server.max_queue ({limits.max_queue})")
        if self._live > limits.max_queue:
            raise full("server.max_queue", limits.max_queue)
        async with self.fleet.admitted(self.config.supervisor.recovery_timeout) as found:
            if not found:
                raise self._unavailable()
            generation, dispatcher = found
            jobs = await self._prepare(requests, generation)
            if self.view.abort_reason or generation.number not in self.view.generations:
                raise self._unavailable()
            self._check_room_for_images(jobs)
            for job in jobs:
                job.began = job.last_token_at = began
                self.metrics.prompt_tokens.inc(len(job.prompt))
                self._jobs.add(job)
                admitted.append(job)
                held.callback(dispatcher.withdraw, job)
                dispatcher.submit(job)

    async def _prepare(self, requests: Sequence[Request], generation: Generation) -> list[Job]:
        """The requests of one call differ only in prompt and seed."""
        generation.check_name(requests[0].model)
        grammar = await grammar_for(requests[0], generation.codec, can_end=bool(generation.plan.model.stop_token_ids))
        jobs: list[Job] = []
        news = asyncio.Event()
        for request in requests:
            if not jobs or jobs[-1].request.prompt is not request.prompt:
                prompt = await generation.encode(request.prompt, self.config.server, request.truncate)
            sampling = generation.sampling(request, len(prompt.tokens), grammar, self.config.server)
            jobs.append(Job(request, prompt, sampling, generation, news))
        return jobs

    def _check_room_for_images(self, jobs: Sequence[Job]) -> None:
        """Router and shard each hold a job's pixels until it ends. One job alone is bounded by the context."""
        if not (asked := sum(job.image_bytes for job in jobs)):
            return
        limit, held = self.config.server.max_image_queue_bytes, sum(job.image_bytes for job in self._jobs)
        if len(jobs) > 1 and asked > limit:
            raise invalid(
                "n", f"{len(jobs)} copies of these images are more than server.max_image_queue_bytes ({limit})"
            )
        if held and held + asked > limit:
            raise full("server.max_image_queue_bytes", limit)

    def _retire(self, job: Job, caller: Caller, outcome: str, error: str | None) -> None:
        self._jobs.remove(job)
        seconds = job.last_token_at - job.began
        if outcome == "finished":
            self.metrics.duration.observe(seconds)
        counts = {"prompt_tokens": len(job.prompt), "completion_tokens": len(job.generated), "attempts": job.attempt}
        ids = {"client_request_id": caller.request_id, "trace_id": self.tracing.record(job, caller, outcome)}
        fields = {"request_id": job.request.id, **{name: each for name, each in ids.items() if each}, **counts}
        fields["seconds"] = round(seconds, 3)
        if error:
            log.warning("request failed", extra={**fields, "error": error})
        else:
            log.info(f"request {outcome}", extra=fields)

    def _unavailable(self) -> RequestError:
        if not self.config.model.id:
            return RequestError(Kind.NOT_FOUND, "this server has no [model]; it only supervises workers")
        status = self.view.status
        return RequestError(
            Kind.UNAVAILABLE, f"not accepting requests ({status.state}): {status.detail}".removesuffix(": ")
        )

    def _note_if_drained(self) -> None:
        if self.view.abort_reason or (self.view.refuse_requests and not self._live and not self.view.workers_remain):
            self.drained.set()
