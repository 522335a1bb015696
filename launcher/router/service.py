"""What every protocol calls: a request's life from its arrival to its end."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import NamedTuple, TypeVar

import psutil

from launcher.config import Config
from launcher.host.cgroup import Cgroups
from launcher.router.answers.answer import Answer
from launcher.router.answers.record import Begun, Record
from launcher.router.health import Health
from launcher.router.helpers.pool import Helpers
from launcher.router.intake.directory import check_is_a_model_for
from launcher.router.intake.gate import Gate
from launcher.router.intake.keyring import Keyring
from launcher.router.intake.names import FindName, name_in_json
from launcher.router.intake.visit import Visit
from launcher.router.live_answers import LiveAnswers
from launcher.router.metrics import Metrics
from launcher.router.preparer import Preparer
from launcher.router.replicas.dispatcher import Dispatcher
from launcher.router.replicas.link import LinkFactory
from launcher.router.requests.errors import ErrorKind, Limit, RequestError, invalid, overloaded
from launcher.router.requests.key import Key
from launcher.router.requests.memory import Charge, RequestMemory, memory_bound
from launcher.router.requests.preparation import ReadRequest, Work, prepare_call
from launcher.router.requests.prepared import PreparedCall
from launcher.router.requests.request import Caller
from launcher.router.requests.served_model import ServedModel
from launcher.router.samples import Samples
from launcher.router.tracing import Tracing
from shard_proto.progress import Progress
from shard_proto.v1.control_pb2 import Destination, Report, RouterResources, View
from shard_proto.v1.inference_pb2 import Status

_Result = TypeVar("_Result")
_WAIT_FOR_LINKS_SECONDS = 0.25
_MODEL_IS_GONE = "the model that began this answer has failed and cannot return"


class Incoming(NamedTuple):
    """A request as its transport has it."""

    body: bytes
    caller: Caller
    record: Record
    charge: Charge  # for its memory; the transport closes it
    route: str = ""  # its path, or its method in gRPC
    model: str | None = None  # what `InferenceService.name_in` has found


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
        self.samples = Samples(self.metrics)
        self.tracing = Tracing()
        self.gate = Gate(report)
        self.dispatcher = Dispatcher(lambda: self.config, new_link, self.metrics, report)
        self.drained = asyncio.Event()  # set when the router should exit
        # Until this is set, calls of an earlier router may be about to go on, so nothing is known to be unused.
        self.has_taken_over = False
        self.report = report  # to the supervisor
        self._progress = progress
        self._preparer = Preparer(lambda: self._helpers_config, Helpers(resources.helper_address, self.memory))
        self._answers = LiveAnswers(self.dispatcher, self.memory, self.tracing)

        self._take_keys(config)
        self.metrics.live = self.gate.places
        self.metrics.count_held = self._count_held
        self.metrics.request_memory.set_function(lambda: self.memory.used)

    @property
    def health(self) -> Health:
        return Health(self.config, self.view, self.dispatcher, self._progress)

    def describe(self, name: str | None, key: Key) -> Destination:
        """For questions about a model, which do not load it."""
        destination = self.gate.directory.find(name, key)
        if not destination.url and not destination.HasField("info"):
            raise self.unavailable(destination)
        return destination

    def configure(self, config: Config) -> None:
        self.config = config
        self._take_keys(config)
        self.memory.bound = memory_bound(config.server, self._machine_bytes)
        self.tracing.send_to(config.log.otlp_endpoint)

    def update(self, view: View) -> None:
        self.view = view
        self.gate.update(view)
        for visit in list(self.gate.visits):
            visit.on_view()
        self.dispatcher.update(view)
        self.report_use()

    async def wait_for_links(self) -> None:
        """For a moment, so that inherited answers do not all go to the replica that happens to shake hands first."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_FOR_LINKS_SECONDS):
                while self.dispatcher.is_connecting:  # noqa: ASYNC110 - it happens once, for milliseconds
                    await asyncio.sleep(0.002)

    def report_use(self) -> None:
        if not self.has_taken_over:
            return
        self.gate.report_to_supervisor(self._answers.models_in_use)
        self._note_if_drained()

    def note_answer_of(self, worker: Destination) -> None:
        """Its first answer shows the supervisor that a worker's process works."""
        if self.gate.answering_pids.get(worker.name) != worker.pid:
            self.gate.answering_pids[worker.name] = worker.pid
            self.report_use()

    def sweep(self, seconds_since_last: float) -> None:
        """The chores that are too costly to do for each token. Call it about once a second."""
        self.dispatcher.call_rolls(seconds_since_last)
        self._answers.sweep()
        self.samples.take(self.view.status.models, time.monotonic())

    async def name_in(self, incoming: Incoming, find: FindName = name_in_json) -> str | None:
        """Where one model gets all requests, that model checks the name itself, and the body is not read twice."""
        is_any_name_right = self.config.is_plain and incoming.caller.key.models is None
        if is_any_name_right or incoming.record.begun:
            return None
        return await self._preparer.find_name(find, incoming.body, directly=not incoming.record.may_be_harmful)

    @contextmanager
    def visit(self, incoming: Incoming, task: str | None = None) -> Iterator[Visit]:
        """Gives a new call a place in its destination's queue, or raises. It counts how the call ends."""
        destination = self.gate.directory.find(incoming.model, incoming.caller.key, task)
        with self._visit(incoming, task, destination.name) as visit:
            is_inherited = incoming.record.takeovers > 0  # the last router may have accepted it already
            is_too_early = not self.view.has_served and not destination.url
            if is_too_early or (self.view.refuse_requests and not is_inherited):
                raise self.unavailable(destination)
            if not is_inherited:
                visit.check_key_has_room()
            self._check_queue(visit)
            yield visit

    async def let_in(self, visit: Visit) -> Destination:
        """Waits until the call's destination is open, and has it loaded if need be. It may be called again."""
        visit.is_inside = False
        visit.generation = 0
        destination = self._destination_of(visit)
        if not self.gate.is_open(destination):
            destination = await self._wait_until_open(visit)
        self.gate.let_in(visit, destination.generation)
        return destination

    async def model_for(self, visit: Visit) -> ServedModel:
        """Lets a call in that only one of our own models can take."""
        check_is_a_model_for(self._destination_of(visit), visit.task)  # before a model is loaded in vain
        destination = await self.let_in(visit)
        check_is_a_model_for(destination, visit.task)
        return self.gate.models[destination.generation]

    def successor(self, visit: Visit, model: ServedModel) -> ServedModel | None:
        """For a call whose generation has ended: the one that it can go to instead, if nothing has been answered."""
        with suppress(RequestError):
            successor = self.gate.open_model(self._destination_of(visit))
            is_the_same_model = successor and (self.config.is_plain or successor.name == model.name)
            if successor and is_the_same_model and successor.reads_prompts_like(model):
                return successor
        return None

    async def run(self, work: Work[_Result], incoming: Incoming, model: ServedModel) -> _Result:
        """Here or in a helper."""
        directly = not incoming.record.may_be_harmful
        return await self._preparer.run(work, incoming.body, model, incoming.charge, directly=directly)

    async def prepare(self, work: Work[_Result], incoming: Incoming) -> _Result:
        """For work that gives no answer, such as tokenizing. It needs no replica, and counts as no request."""
        destination = self.describe(incoming.model, incoming.caller.key)
        if model := self.gate.models.get(destination.generation):
            return await self.run(work, incoming, model)
        visit = self._new_visit(incoming, None, destination.name)
        with self.gate.holding(visit):
            self._check_queue(visit)
            return await self.run(work, incoming, await self.model_for(visit))

    @asynccontextmanager
    async def answer(self, read: ReadRequest, incoming: Incoming) -> AsyncIterator[Answer]:
        """Takes a call in, or raises. Leaving the block, in any way, cancels what is left of it."""
        record = incoming.record
        takeovers = record.takeovers  # the record forgets them once the response is complete
        inherited = record.begun
        if inherited:
            visiting = self._visit(incoming, "generate", inherited.call.destination)
        else:
            visiting = self.visit(incoming, "generate")
        with visiting as visit:
            if inherited:
                begun, model = self._go_on_with(inherited, visit)
            else:
                begun, model = await self._take_in(read, incoming, visit)
            # Nothing is awaited from here to the `yield`, so the generation stays in use and the checks still hold.
            self.gate.resize(visit, len(begun.call.choices))
            incoming.charge.add(begun.call.size, may_refuse=not inherited)
            if not inherited:
                self._admit(begun.call, visit, is_inherited=takeovers > 0)
                record.add_begun(begun)
                self.metrics.log.ignored(begun.call.ignored)
            answer = Answer(begun, model, record, self.dispatcher.submit, visit.key_metrics.generated_tokens)
            self._answers.add(answer)
            visit.has_begun = True
            visit.is_inside = False  # from now on its jobs tell whether it needs its generation
            visit.on_view = partial(self._follow_generation, answer, visit)
            visit.on_view()
            error = None
            try:
                record.claim()
                yield answer
                visit.is_finished = answer.is_complete
            except RequestError as failure:
                error = failure
                raise
            finally:
                self._answers.end(answer, visit, incoming.caller, error, takeovers)

    def unavailable(self, destination: Destination) -> RequestError:
        status = self.view.status
        subject, state, detail = "not accepting requests", status.state, status.detail
        if self.view.has_served and not self.config.is_plain and not self.view.refuse_requests:
            subject = f"{destination.name!r} is not accepting requests"
            state, detail = _state_of(destination, status)
        message = f"{subject} ({state}): {detail}" if detail else f"{subject} ({state})"
        return RequestError(ErrorKind.UNAVAILABLE, message)

    def why_gone(self, visit: Visit) -> RequestError:
        """For a call whose generation has ended under it."""
        destination = self.gate.directory.called(visit.name)
        reason = f"{_MODEL_IS_GONE}: {destination.error}" if destination and destination.error else _MODEL_IS_GONE
        return RequestError(ErrorKind.UNAVAILABLE, self.view.abort_reason or reason)

    def _take_keys(self, config: Config) -> None:
        self.keys = Keyring(config)
        self.metrics.key_names = self.keys.names
        self._helpers_config = config.without_keys()  # it is sent along with a client's body

    def _new_visit(self, incoming: Incoming, task: str | None, name: str) -> Visit:
        key = incoming.caller.key
        return Visit(incoming.model, task, name, self.metrics.of(name), key, self.metrics.of_key(key.name))

    @contextmanager
    def _visit(self, incoming: Incoming, task: str | None, name: str) -> Iterator[Visit]:
        visit = self._new_visit(incoming, task, name)
        error = None
        unkept_calls = 0 if incoming.record.is_kept else 1
        self.metrics.unkept_calls.add(unkept_calls)
        visit.key_metrics.live += 1
        try:
            with self.gate.holding(visit):
                yield visit
        except RequestError as failure:
            error = failure
            error.is_counted = True
            if not visit.has_begun and not error.limit:
                self.metrics.log.refused(error, incoming.route, visit.key)
            raise
        finally:
            self.metrics.unkept_calls.add(-unkept_calls)
            visit.metrics.requests[visit.outcome(error)].add(visit.places)
            visit.key_metrics.live -= 1
            visit.key_metrics.requests[visit.outcome(error)].add()
            self._note_if_drained()

    def _check_queue(self, visit: Visit) -> None:
        if self.gate.places[visit.name] > self.config.server.max_queue:  # this one is counted already
            raise overloaded(Limit.QUEUE, self.config.server.max_queue)

    def _destination_of(self, visit: Visit) -> Destination:
        """A reload may have given its name to another since it came, or changed what its key may use."""
        visit.key = self.keys.latest(visit.key)
        directory = self.gate.directory
        destination = None if visit.asked else directory.called(visit.name)
        destination = destination or directory.find(visit.asked, visit.key, visit.task)
        self.gate.rename(visit, destination.name)
        return destination

    async def _wait_until_open(self, visit: Visit) -> Destination:
        visit.is_waiting = True
        try:
            if visit.name not in self.gate.reported.awaited:
                self.report_use()
            with suppress(TimeoutError):
                async with asyncio.timeout(self.config.supervisor.recovery_timeout):
                    while not (self.view.abort_reason or self._destination_of(visit).error):
                        if self.gate.is_open(destination := self._destination_of(visit)):
                            return destination
                        await self.gate.next_view()
        finally:
            visit.is_waiting = False
        raise self.unavailable(self._destination_of(visit))

    async def _take_in(self, read: ReadRequest, incoming: Incoming, visit: Visit) -> tuple[Begun, ServedModel]:
        arrived_at = time.monotonic()
        model = await self.model_for(visit)
        call = await self.run(partial(prepare_call, read), incoming, model)
        if self.view.abort_reason:
            raise self.unavailable(self._destination_of(visit))
        # A body can have a name in two places, and its protocol may have read the other one.
        self.gate.directory.check_allowed(call.model_name, visit.key)
        call = call._replace(priority=visit.key.priority_for(call.priority))
        return Begun(call, arrived_at, visit.key), model

    def _go_on_with(self, begun: Begun, visit: Visit) -> tuple[Begun, ServedModel]:
        model = self.gate.models.get(begun.call.generation)
        if model is None:
            raise RequestError(ErrorKind.UNAVAILABLE, _MODEL_IS_GONE)
        visit.metrics.taken_over.add(len(begun.call.choices))
        return begun, model

    def _admit(self, call: PreparedCall, visit: Visit, *, is_inherited: bool) -> None:
        for choice in call.choices:
            self.dispatcher.check_not_blamed(choice.fingerprint)
        max_queue = self.config.server.max_queue
        if len(call.choices) > max_queue:
            raise invalid("n", f"{len(call.choices)} choices are more than server.max_queue ({max_queue})")
        if self.gate.places[visit.name] > max_queue and not is_inherited:
            raise overloaded(Limit.QUEUE, max_queue)
        if call.image_bytes:
            self._answers.check_room_for_images(call, self.config.server)
        visit.count_prompt(sum(len(choice.prompt.tokens) for choice in call.choices))

    def _follow_generation(self, answer: Answer, visit: Visit) -> None:
        """If its generation has failed, an answer goes to the next if it has not begun, and otherwise fails too."""
        if not self.gate.has_ended(answer.model.generation) and not self.view.abort_reason:
            return
        may_move = not self.view.abort_reason and not answer.has_begun
        if successor := self.successor(visit, answer.model) if may_move else None:
            answer.move_to(successor)
        else:
            answer.fail(self.why_gone(visit))

    def _count_held(self, name: str) -> int:
        waiting = sum(visit.is_waiting and visit.name == name for visit in self.gate.visits)
        generations = [model.generation for model in self.gate.models.values() if model.name == name]
        return waiting + self.dispatcher.count_held(generations)

    def _note_if_drained(self) -> None:
        # While workers remain the router stays, to answer probes.
        is_idle = self.has_taken_over and not self.gate.visits and not self.view.workers_remain
        if self.view.abort_reason or (self.view.refuse_requests and is_idle):
            self.drained.set()


def _state_of(destination: Destination, status: Status) -> tuple[str, str]:
    for model in status.models:
        if model.name == destination.name:
            return model.state, model.detail
    states = [worker.state for worker in status.workers if worker.name == destination.name]
    return states[0] if states else "starting", destination.error
