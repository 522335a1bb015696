"""Seeded mixes of requests, crashes, router kills and reloads, with what must hold at every turn and in the end."""

import random
import signal
from dataclasses import dataclass

import pytest

from shard_proto.causes import Cause
from shard_proto.progress import Phase
from shard_proto.v1.control_pb2 import RouterGenerations
from tests.launcher.supervisor import fake_processes
from tests.launcher.supervisor.fake_server import make_config, model, worker

ROOM = 3  # for so many shards
SETTINGS = {"supervisor.max_restarts": 1, "supervisor.recovery_timeout": 8}
MODELS = "abcd"
WORKERS = "vw"  # they list the same GPU


@dataclass(eq=False)
class Call:
    name: str
    steps_left: int
    generation: int | None = None  # set when it is let in; a worker's is 0


class Router(fake_processes.FakeRouter):
    """Follows each call as the real one does. The calls outlive it."""

    def _work(self):
        super(fake_processes.FakeRouter, self)._work()
        view = self._view
        if view is None:
            return
        self._become_ready()
        calls = self._server.calls
        calls[:] = [call for call in calls if self._goes_on(call, view)]
        inside = [call for call in calls if call.generation is not None]
        open_generations = {each.generation for each in view.intake.destinations if each.is_open}
        report = RouterGenerations(
            serial=view.intake.serial,
            loaded=view.generations,
            in_use=sorted((open_generations | {call.generation for call in inside}) - {0}),
            busy=sorted({call.name for call in inside}),
            awaited=sorted({call.name for call in calls if call not in inside}),
        )
        if report != self._reported:
            self._reported = report
            self.report(router_generations=report)
        if view.abort_reason or (view.refuse_requests and not calls and not view.workers_remain):
            self.exit_with(0)

    def _goes_on(self, call, view):
        destination = next((each for each in view.intake.destinations if each.name == call.name), None)
        if call.generation is None:
            if destination is None or destination.error:
                return False
            if destination.is_open and (destination.url or destination.generation in view.generations):
                call.generation = destination.generation
        elif call.generation == 0:
            call.steps_left -= 1
        elif call.generation not in view.generations:
            assert call.generation in self._server.harmed, f"the generation of {call} was ended under it"
            return False
        elif any(route.endpoint for route in view.routes if route.replica.generation == call.generation):
            call.steps_left -= 1
        return call.steps_left > 0


class History:
    def __init__(self, seed, start):
        self.random = random.Random(seed)
        self.doomed = None  # the name of the model whose shards cannot load
        models, workers = self._tables()
        server = self.server = start(SETTINGS, workers, models, capacity={"cpu": ROOM})
        server.calls = []
        server.harmed = set()  # the generations that have lost a shard
        server.faults["shard"] = self._watch_shard
        server.faults["worker"] = self._watch_worker
        self._plain_result = server.preflight_result
        server.preflight_result = self._preflight_result

    def play(self, steps):
        actions = {self._call: 12, self._reload: 3, self._kill: 2, self._doom: 1, self._change_weights: 1}
        for action in self.random.choices(list(actions), list(actions.values()), k=steps):
            action()
            self._run_for(self.random.choice([0.03, 0.1, 0.3, 1.5]))

    def settle(self):
        server = self.server
        self.doomed = None
        is_stopping = self.random.random() < 0.5
        if is_stopping:
            server.signal(signal.SIGTERM)
        self._run(lambda: not server.calls and server.status.reload.state in ("", "done", "failed"))
        if not is_stopping:
            self._run(lambda: set(server.states().values()) <= {"ready", "unloaded", "failed"})
            server.signal(signal.SIGTERM)
        began = server.now
        server.run_until_stopped()
        assert server.now - began < 20, "it waited for supervisor.drain_timeout"

    def _run_for(self, seconds):
        until = self.server.now + seconds
        self._run(lambda: self.server.now > until)

    def _run(self, condition):
        """The server may end, once every model has failed."""
        self.server.run_until(lambda: self.server.stopped or condition())

    def _tables(self):
        """As in a real placement, those that load at the start leave room for any one on demand."""
        choose = self.random.choice
        models = []
        for index, name in enumerate(self.random.sample(MODELS, choose([1, 2, 3, 4, 4]))):
            keys = {"id": choose(["first", "first", "first", "second"])}
            if index >= ROOM - 1 or self.random.random() < 0.7:
                keys |= {"load": "demand", "idle_timeout": choose([None, 1])}
            models.append(model(name, **keys))
        routed = {"url": "http://127.0.0.1:9", "load": "demand", "idle_timeout": 1}
        workers = [worker(name, serves=[name], gpus=[choose([0, 0, 1])], **routed) for name in WORKERS]
        return models, choose([[], workers])

    def _preflight_result(self, config):
        """Crowded as real preflight would have it, by what it was told."""
        result = self._plain_result(config)
        loaded = self.server.setups[-1].loaded_models
        starting = [each for each in config.models if each.load == "start" or each.name in loaded]
        if loaded and len(loaded) + len(starting) > ROOM:
            result.crowded.append("cpu")
        return result

    def _call(self):
        if self.server.view.has_served:
            name = self.random.choice(self.server.view.intake.destinations).name
            self.server.calls.append(Call(name, self.random.choice([1, 5, 30])))

    def _reload(self):
        if self.random.random() < 0.3:
            self.server.signal(signal.SIGHUP)
        else:
            models, workers = self._tables()
            self.server.reload(make_config(SETTINGS, workers, models))

    def _kill(self):
        role = self.random.choice(["router", "shard", "shard", "worker"])
        if living := self.server.living(role):
            self._harm(self.random.choice(living)).die(signal.SIGKILL)

    def _doom(self):
        self.doomed = self.random.choice([None, *MODELS])

    def _change_weights(self):
        if shards := self.server.shards():
            self.server.weights.checksum += self.random.choice([0, 1])
            self._harm(self.random.choice(shards)).fail(Cause.WEIGHTS_CHANGED, exit_code=75)

    def _harm(self, process):
        """A shard that reloads have kept is in later generations than it knows of."""
        if process.role == "shard" and process.assignment:
            self.server.harmed.update(self.server.view.generations)
            self.server.harmed.add(self.server.view.latest_generation + 1)
        return process

    def _watch_shard(self, shard):
        shard.seconds_to_die = 0.2
        assert len(self.server.shards()) <= ROOM
        if shard.assignment and shard.assignment.plan.model.name == self.doomed and shard.phase == Phase.LOADING:
            self._harm(shard).die(signal.SIGKILL)

    def _watch_worker(self, _worker):
        gpus = [each.environment["CUDA_VISIBLE_DEVICES"] for each in self.server.living("worker")]
        assert len(gpus) == len(set(gpus))


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(4, 40))])
def test_nothing_is_lost_nothing_is_overfull_and_all_settles(start, monkeypatch, seed):
    monkeypatch.setitem(fake_processes.BY_ENTRY, "launcher.router.main:main", Router)
    history = History(seed, start)
    history.play(steps=70)
    history.settle()
