"""What every protocol calls: a request's life from its arrival to its end, and the server's health."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import NamedTuple, TypeVar

import psutil

from launcher.config import Config
from launcher.host.cgroup import Cgroups
from launcher.router.answers.answer import Answer
from launcher.router.answers.record import Begun, Record
from launcher.router.generations import LoadedGenerations
from launcher.router.helpers.pool import Helpers
from launcher.router.metrics import Metrics
from launcher.router.preparer import Preparer
from launcher.router.replicas.dispatcher import Dispatcher
from launcher.router.replicas.link import LinkFactory
from launcher.router.requests.errors import ErrorKind, Limit, RequestError, invalid, overloaded
from launcher.router.requests.memory import Charge, RequestMemory, memory_bound
from launcher.router.requests.preparation import ReadRequest, Work, prepare_call
from launcher.router.requests.prepared import PreparedCall
from launcher.router.requests.request import Caller
from launcher.router.requests.served_model import ServedModel
from launcher.router.tracing import Tracing
from shard_proto.progress import Progress
from shard_proto.v1.control_pb2 import Report, RouterResources, View
from shard_proto.v1.inference_pb2 import Status

log = logging.getLogger(__name__)
_Result = TypeVar("_Result")
_KEEP_ALIVE_SECONDS = 2.0
_WAIT_FOR_LINKS_SECONDS = 0.25
_MODEL_IS_GONE = "the model that began this answer has failed and cannot return"
_LARGE_ANSWER = 1 / 64  # of the router's memory for requests
_MIN_SILENCE_SECONDS = 2  # however short the stall timeout, the supervisor may be silent for this long


class Incoming(NamedTuple):
    """A request as its transport has it."""

    body: bytes
    caller: Caller
    record: Record
    charge: Charge  # for its memory; the transport closes it
    route: str = ""  # its path, or its method in gRPC


class InferenceService:
    def __init__(
        self,
        config: Config,
        resources: RouterResources,
        progress: Progress,
        report: Callable[[Report], None],
        new_link: LinkFactory,
    ) -> None:
        # Both are replaced as the supervisor sends new ones, so read them anew after every await.
        self.config = config
        self.view = View(status=Status(state="starting"))

        self._machine_bytes = Cgroups().memory_limit() or psutil.virtual_memory().total
        self.memory = RequestMemory(memory_bound(config.server, self._machine_bytes))
        self.metrics = Metrics(lambda: self.view, resources.counters_file, local=config.has_local_shards)
        self.tracing = Tracing()
        self.generations = LoadedGenerations(report)
        self.drained = asyncio.Event()  # set when the router should exit
        # Until this is set, calls of an earlier router may be about to go on, so nothing is known to be unused.
        self.has_taken_over = False
        self._progress = progress
        self._dispatcher = Dispatcher(lambda: self.config, new_link, self.metrics, report)
        self._preparer = Preparer(lambda: self.config, Helpers(resources.helper_address, self.memory))

        # The choices of the calls inside `answer`. A call counts as one from its arrival until it is prepared, so that
        # server.max_queue also bounds those that wait for a helper or for the intake.
        self._live_requests = 0
        self._answers: set[Answer] = set()  # including those that are over and still being read

        self.metrics.live.set_function(lambda: self._live_requests)
        self.metrics.held.set_function(lambda: self.generations.waiting_for_intake + self._dispatcher.held_count)
        self.metrics.request_memory.set_function(lambda: self.memory.used)

    @property
    def model(self) -> ServedModel:
        """For questions about the model. During a reload an answer may have another."""
        current = self.generations.current
        if current is None:
            raise self._unavailable()
        return current

    @property
    def status(self) -> Status:
        """The supervisor's, unless this router knows that no replica can be reached."""
        status = self.view.status
        if status.state not in ("ready", "degraded") or self._can_generate or not self.config.model.id:
            return status
        corrected = Status()
        corrected.CopyFrom(status)
        corrected.state = "recovering" if self.view.has_served else "starting"
        corrected.detail = "the router has no link to a replica"
        return corrected

    @property
    def healthy(self) -> bool:
        state = self.view.status.state
        if not self.config.model.id:
            return state == "ready" and self.has_supervisor
        is_stopping = state in ("draining", "failed")
        return self._can_generate and self.view.has_served and not is_stopping

    @property
    def supervisor_silence(self) -> float:
        """The seconds since the supervisor last looked at this process."""
        return time.monotonic() - self._progress.watched_at_ms / 1000

    @property
    def has_supervisor(self) -> bool:
        return self.supervisor_silence <= max(_MIN_SILENCE_SECONDS, self.config.supervisor.stall_timeout)

    @property
    def _can_generate(self) -> bool:
        current = self.generations.current
        return current is not None and self._dispatcher.can_generate(current.generation)

    def configure(self, config: Config) -> None:
        self.config = config
        self.memory.bound = memory_bound(config.server, self._machine_bytes)
        self.tracing.send_to(config.log.otlp_endpoint)

    def update(self, view: View) -> None:
        self.view = view
        self.generations.update(view)
        for answer in self._answers:
            self._follow_generation(answer)
        self._dispatcher.update(view)
        self.report_use()

    async def wait_for_links(self) -> None:
        """For a moment, so that inherited answers do not all go to the replica that happens to shake hands first."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_FOR_LINKS_SECONDS):
                while self._dispatcher.is_connecting:  # noqa: ASYNC110 - it happens once, for milliseconds
                    await asyncio.sleep(0.002)

    def report_use(self) -> None:
        if not self.has_taken_over:
            return
        self.generations.report_to_supervisor(each.model.generation for each in self._answers if not each.is_over)
        self._note_if_drained()

    def sweep(self, seconds_since_last: float) -> None:
        """The chores that are too costly to do for each token. Call it about once a second."""
        self._dispatcher.call_rolls(seconds_since_last)
        quiet_since = time.monotonic() - _KEEP_ALIVE_SECONDS
        for answer in self._answers:
            if all(job.last_token_at <= quiet_since for job in answer.jobs):
                answer.wake()
        self.memory.in_answers = sum(answer.size for answer in self._answers)
        if self.memory.used > self.memory.share:
            self._end_largest_answer()

    async def prepare(self, work: Work[_Result], incoming: Incoming) -> _Result:
        """For work that gives no answer, such as tokenizing."""
        return await self._prepare(work, incoming, self.model)

    @asynccontextmanager
    async def answer(self, read: ReadRequest, incoming: Incoming) -> AsyncIterator[Answer]:
        """Takes a call in, or raises. Leaving the block, in any way, cancels what is left of it."""
        record = incoming.record
        takeovers = record.takeovers  # the record forgets them once the response is complete
        outcome = "cancelled"
        error_message = None
        answer = None
        choices = 1
        self._live_requests += 1
        unkept_calls = 0 if record.is_kept else 1
        self.metrics.unkept_calls.add(unkept_calls)
        try:
            begun, model = self._go_on_with(record.begun) if record.begun else await self._take_in(read, incoming)
            # Nothing is awaited from here to the `yield`, so the generation stays in use and the checks still hold.
            choices = len(begun.call.choices)
            self._live_requests += choices - 1
            incoming.charge.add(begun.call.size, may_refuse=not record.begun)
            if not record.begun:
                self._admit(begun.call, is_inherited=takeovers > 0)
                record.add_begun(begun)
                self.metrics.log.ignored(begun.call.ignored)
            answer = Answer(begun, model, record, self._dispatcher.submit)
            self._answers.add(answer)
            self._follow_generation(answer)
            record.claim()
            yield answer
            if answer.is_complete:
                outcome = "finished"
        except RequestError as error:
            outcome = error.kind.label
            error_message = str(error)
            error.is_counted = True
            if answer is None and not error.limit:
                self.metrics.log.refused(error, incoming.route)
            raise
        finally:
            self._live_requests -= choices
            self.metrics.unkept_calls.add(-unkept_calls)
            self.metrics.requests[outcome].add(choices)
            if answer:
                self._end(answer, incoming.caller, outcome, error_message, takeovers)
            self._note_if_drained()

    async def _take_in(self, read: ReadRequest, incoming: Incoming) -> tuple[Begun, ServedModel]:
        arrived_at = time.monotonic()
        is_inherited = incoming.record.takeovers > 0  # the last router may have accepted it already
        if not self.view.has_served or not self.config.model.id or (self.view.refuse_requests and not is_inherited):
            raise self._unavailable()
        if self._live_requests > self.config.server.max_queue:  # this one is counted already
            raise overloaded(Limit.QUEUE, self.config.server.max_queue)
        async with self.generations.intake(self.config.supervisor.recovery_timeout) as model:
            if model is None:
                raise self._unavailable()
            call = await self._prepare(partial(prepare_call, read), incoming, model)
        if self.view.abort_reason:
            raise self._unavailable()
        return Begun(call, arrived_at), model

    async def _prepare(self, work: Work[_Result], incoming: Incoming, model: ServedModel) -> _Result:
        directly = not incoming.record.may_be_harmful
        return await self._preparer.run(work, incoming.body, model, incoming.charge, directly=directly)

    def _go_on_with(self, begun: Begun) -> tuple[Begun, ServedModel]:
        model = self.generations.models.get(begun.call.generation)
        if model is None:
            raise RequestError(ErrorKind.UNAVAILABLE, _MODEL_IS_GONE)
        self.metrics.taken_over.add(len(begun.call.choices))
        return begun, model

    def _admit(self, call: PreparedCall, *, is_inherited: bool) -> None:
        for choice in call.choices:
            self._dispatcher.check_not_blamed(choice.fingerprint)
        max_queue = self.config.server.max_queue
        if len(call.choices) > max_queue:
            raise invalid("n", f"{len(call.choices)} choices are more than server.max_queue ({max_queue})")
        if self._live_requests > max_queue and not is_inherited:
            raise overloaded(Limit.QUEUE, max_queue)
        if call.image_bytes:
            self._check_room_for_images(call)
        self.metrics.prompt_tokens.add(sum(len(choice.prompt.tokens) for choice in call.choices))

    def _check_room_for_images(self, call: PreparedCall) -> None:
        """Router and shard each hold a job's pixels until it ends. One job alone is bounded by the context."""
        limit = self.config.server.max_image_queue_bytes
        if len(call.choices) > 1 and call.image_bytes > limit:
            problem = f"{len(call.choices)} copies of these images are more than {Limit.IMAGE_QUEUE} ({limit})"
            raise invalid("n", problem)
        live_bytes = sum(answer.call.image_bytes for answer in self._answers)
        if live_bytes and live_bytes + call.image_bytes > limit:
            raise overloaded(Limit.IMAGE_QUEUE, limit)

    def _follow_generation(self, answer: Answer) -> None:
        """If its generation has failed, an answer goes to the next if it has not begun, and otherwise fails too."""
        if answer.model.generation in self.view.generations and not self.view.abort_reason:
            return
        successor = None if self.view.abort_reason else self.generations.open
        if successor and not answer.has_begun and successor.reads_prompts_like(answer.model):
            answer.move_to(successor)
            return
        answer.fail(RequestError(ErrorKind.UNAVAILABLE, self.view.abort_reason or _MODEL_IS_GONE))

    def _end_largest_answer(self) -> None:
        """Only if it has much more than an even share, so that nobody loses an ordinary answer to a large neighbour."""
        growing = [answer for answer in self._answers if not answer.is_over]
        largest = max(growing, key=lambda answer: answer.size, default=None)
        if largest and largest.size > self.memory.share * _LARGE_ANSWER:
            problem = f"this answer has outgrown its part of {Limit.REQUEST_MEMORY} ({self.memory.bound})"
            message = f"{problem}; stream it, or ask for fewer choices or logprobs"
            largest.fail(RequestError(ErrorKind.TOO_LARGE, message, limit=Limit.REQUEST_MEMORY))

    def _end(self, answer: Answer, caller: Caller, outcome: str, error_message: str | None, takeovers: int) -> None:
        """Frees what each job holds, and gives it its duration, its trace and its line in the log."""
        self._answers.remove(answer)
        for job in answer.jobs:
            self._dispatcher.withdraw(job)
            seconds = job.last_token_at - answer.arrived_at
            if outcome == "finished":
                self.metrics.duration.observe(seconds)
            fields: dict[str, object] = {"request_id": answer.call.id}
            if caller.request_id:
                fields["client_request_id"] = caller.request_id
            if trace_id := self.tracing.record(answer, job, caller, outcome):
                fields["trace_id"] = trace_id
            fields["prompt_tokens"] = len(job.prompt.tokens)
            fields["completion_tokens"] = len(job.generated)
            fields["attempts"] = job.attempt + takeovers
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
        is_idle = self.has_taken_over and not self._live_requests and not self.view.workers_remain
        if self.view.abort_reason or (self.view.refuse_requests and is_idle):
            self.drained.set()
