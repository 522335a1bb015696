"""The router's real service and dispatchers, with the test in the place of supervisor, shards, clients and clock."""

import asyncio
import selectors
from copy import deepcopy

from tokenizers import Tokenizer, decoders, models

from launcher.config import Config
from launcher.router.answers.events import Delta
from launcher.router.answers.record import Record
from launcher.router.requests.errors import RequestError
from launcher.router.requests.key import ANYONE
from launcher.router.requests.memory import Charge
from launcher.router.requests.request import Caller, Parameters, Request
from launcher.router.requests.served_model import ServedModel
from launcher.router.service import Incoming, InferenceService
from shard_proto.progress import Progress
from shard_proto.v1.control_pb2 import Plan, Route, RouterResources, View
from shard_proto.v1.engine_pb2 import RollCall, StepOutput, Token

RECOVERY_TIMEOUT = 60
MAX_QUEUE = 8
VOCABULARY = "abcdefghijklmnopqrstuvwxyz"


class _SkippingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and no timer is set"
        self.now += timeout
        return []


class FakeClockLoop(asyncio.SelectorEventLoop):
    """Whenever nothing is left to run, its clock jumps to the next timer."""

    def __init__(self):
        self._clock = _SkippingSelector()
        super().__init__(self._clock)
        self.callback_errors = []
        self.set_exception_handler(lambda _, context: self.callback_errors.append(context))

    def time(self):
        return self._clock.now


async def settle():
    """Returns once all that can run without waiting for a timer has run."""
    await asyncio.sleep(0.001)


def write_tokenizer(folder):
    """Each letter is a token."""
    path = folder / "tokenizer.json"
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(VOCABULARY)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(path))
    return path


class FakeShard:
    """A link, and the replica at its other end. The token that it generates at a position is that position."""

    def __init__(self, callbacks):
        self.callbacks = callbacks
        self.is_open = False
        self.is_connected = True
        self.roll_calls = 0  # that it has yet to answer
        self.submits = []  # all that it has been sent
        self.running = {}  # by request, its latest Submit, to whose `generated` each step adds

    def open(self):
        self.is_open = True
        self.callbacks.on_up()

    def close(self):
        self.is_open = False

    def send(self, command):
        assert self.is_open
        if command.HasField("submit"):
            self.submits.append(deepcopy(command.submit))
            self.running[command.submit.request] = command.submit
        elif command.roll_call:
            self.roll_calls += 1
        else:
            self.running.pop(command.cancel, None)

    @property
    def prompts(self):
        return ["".join(VOCABULARY[token] for token in submit.prompt) for submit in self.running.values()]

    def next_tokens(self):
        """Takes a step, but sends nothing."""
        tokens = []
        for request, submit in list(self.running.items()):
            position = len(submit.generated)
            submit.generated.append(position)
            token = Token(request=request, attempt=submit.attempt, position=position, id=position)
            if len(submit.generated) == submit.sampling.max_tokens:
                token.finish_reason = "length"
                del self.running[request]
            tokens.append(token)
        return tokens

    async def deliver(self, tokens):
        self.callbacks.on_output(StepOutput(tokens=tokens))
        await settle()

    async def answer_roll_call(self):
        self.roll_calls -= 1
        self.callbacks.on_output(StepOutput(roll_call=RollCall(requests=self.running)))
        await settle()

    async def step(self, count=1):
        for _ in range(count):
            await self.deliver(self.next_tokens())


class Call:
    """A client's call, which reads its answer in the background."""

    def __init__(self, service, request, record, key):
        self.text = ""
        self.error = None
        self._task = asyncio.create_task(self._read(service, request, record, key))

    async def _read(self, service, request, record, key):
        incoming = Incoming(b"", Caller(key=key), record, Charge(service.memory))
        try:
            async with service.answer(lambda *_: request, incoming) as answer:
                async for events in answer.batches():
                    self.text += "".join(event.text for event in events if isinstance(event, Delta))
        except RequestError as error:
            self.error = error

    @property
    def is_waiting(self):
        return not self._task.done()

    async def leave(self):
        self._task.cancel()
        await settle()


class Router:
    def __init__(self, tokenizer_file):
        self._tokenizer_file = tokenizer_file
        self._shards_by_endpoint = {}
        self.reports = []
        self.view = View(has_served=True, status={"state": "ready"})  # change it, and then call `send_view`
        self.view.intake.serial = 2
        self.view.intake.destinations.add(name="letters", names=["letters"], info={"task": "generate"})
        settings = {
            "model": {"id": "a/b"},
            "server": {"max_queue": MAX_QUEUE},
            "supervisor": {"recovery_timeout": RECOVERY_TIMEOUT},
        }
        config = Config.model_validate(settings)
        self.service = InferenceService(config, RouterResources(), Progress(), self.reports.append, self._link)
        self.service.update(View(intake={"serial": 1, "destinations": [{"name": "a/b", "names": ["a/b"]}]}))
        self.service.has_taken_over = True

    def _link(self, route, callbacks, _timeout):
        shard = FakeShard(callbacks)
        self._shards_by_endpoint[route.endpoint] = shard
        return shard

    async def send_view(self):
        self.service.update(deepcopy(self.view))
        await settle()

    def send_plan(self, generation):
        model = {"name": "letters", "tokenizer_file": str(self._tokenizer_file), "vocab_size": len(VOCABULARY)}
        self.service.gate.add(ServedModel(Plan(generation=generation, max_context=4096, model=model)))

    async def start_generation(self, generation, replicas):
        """Returns its shards. It gets no request before `set_intake`."""
        self.send_plan(generation)
        self.view.generations.append(generation)
        self.view.latest_generation = generation
        return [await self.start_replica(index, generation) for index in range(replicas)]

    async def set_intake(self, generation):
        """With 0, new requests wait."""
        self.view.intake.serial += 1
        (destination,) = self.view.intake.destinations
        destination.is_open = bool(generation)
        if generation:
            destination.generation = generation
        await self.send_view()

    async def serve(self, replicas=1):
        """Starts the first generation, and returns its shards."""
        shards = await self.start_generation(1, replicas)
        await self.set_intake(1)
        return shards

    async def start_replica(self, index=0, generation=1):
        endpoint = f"start {len(self._shards_by_endpoint)}"
        self._route(index, generation).endpoint = endpoint
        await self.send_view()
        return self._shards_by_endpoint[endpoint]

    async def lose_replica(self, index=0, generation=1, *, requests_suspected=False):
        route = self._route(index, generation)
        route.endpoint = ""
        route.requests_suspected = requests_suspected
        await self.send_view()

    async def crash_and_restart(self, index=0):
        """A crash that a request may have caused. Returns the new shard."""
        await self.lose_replica(index, requests_suspected=True)
        return await self.start_replica(index)

    def _route(self, index, generation):
        wanted = Route(replica={"generation": generation, "index": index}, prefix_tokens=10_000)
        wanted.id = index
        wanted.model = "letters"
        for route in self.view.routes:
            if route.replica == wanted.replica:
                return route
        self.view.routes.append(wanted)
        return self.view.routes[-1]

    async def call(self, prompt, *, choices=1, max_tokens=5, record=None, key=ANYONE, priority=None, **parameters):
        """Undisturbed, the answer is "abcde"."""
        tokens = [VOCABULARY.index(letter) for letter in prompt]
        request = Request("id", [tokens], Parameters(max_tokens=max_tokens, **parameters), n=choices, priority=priority)
        call = Call(self.service, request, record or Record(), key)
        await settle()
        return call

    def reported(self, field):
        return [getattr(report, field) for report in self.reports if report.HasField(field)]

    def metric(self, name, **labels):
        return self.service.metrics.registry.get_sample_value(name, {"model": "letters", **labels})
