"""Seeded mixes of commands, crashes, router kills and reloads, with what must hold at every turn and in the end."""

import random
import signal

import pytest

from tests.launcher.supervisor.fake_server import make_config, model

SETTINGS = {"supervisor.max_restarts": 1000, "supervisor.drain_timeout": 2}


class History:
    def __init__(self, seed, serve):
        self.random = random.Random(seed)
        self.has_several_models = seed % 2
        self.killed = set()
        crowded = [] if self.has_several_models else self.random.choice([[], ["cpu"]])
        self.server = serve(*self._tables(), crowded=crowded)
        self.server.faults["router"] = self._check
        self.server.faults["shard"] = lambda shard: setattr(shard, "seconds_to_die", 0.1)

    def play(self, steps):
        actions = {self._command: 8, self._use: 4, self._reload: 2, self._kill: 2}
        for action in self.random.choices(list(actions), list(actions.values()), k=steps):
            action()
            self.server.run_for(self.random.choice([0.03, 0.1, 0.3, 1]))

    def settle(self):
        server = self.server
        server.run_for(1)
        server.run_until(lambda: server.living("router"))
        server.router.busy.clear()
        server.run_until(lambda: all(command.state != "running" for command in server.status.commands))
        server.run_until_ready()
        assert "draining" not in server.replica_states()
        for number in server.view.replica_ids:
            assert server.run_command("resume", number).state == "done"
        assert set(server.run_until_ready().replica_states()) == {"ready"}
        assert set(server.incidents("pid")) <= self.killed

    def _tables(self):
        settings = SETTINGS | {"shards.replicas": self.random.choice([1, 2, 2, 3, 3])}
        settings["server.max_queue"] = self.random.choice([100, 200])
        models = [model("a"), model("b", load="demand", idle_timeout=1)] if self.has_several_models else []
        return settings, (), models

    def _command(self):
        action = self.random.choice(["drain", "drain", "resume", "restart"])
        self._through_the_router(action, self.random.choice(self.server.view.replica_ids))

    def _through_the_router(self, *command):
        self.server.run_until(lambda: self.server.living("router"))
        self.server.give(*command)

    def _use(self):
        for router in self.server.living("router"):
            router.busy_replicas = set(self.random.sample(range(6), 3))
            router.busy.clear()
            if self.has_several_models and self.random.random() < 0.5:
                router.awaited.add("b")

    def _reload(self):
        self.server.write_config(make_config(*self._tables()))
        self._through_the_router("reload")

    def _kill(self):
        if living := self.server.living(self.random.choice(["router", "shard", "shard"])):
            victim = self.random.choice(living)
            self.killed.add(victim.pid)
            victim.die(signal.SIGKILL)

    def _check(self, _router):
        status = self.server.status
        drained = {replica.id for replica in status.replicas if replica.state == "drained"}
        for replica in [*status.replicas, *status.reload.replicas]:
            assert not (replica.id in drained and replica.shards), f"replica {replica.id} is drained and runs"
        for name in {route.model for route in self.server.view.routes}:
            assert {route.id for route in self.server.view.routes if route.model == name} - drained


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 24))])
def test_a_drained_replica_never_runs_one_always_remains_and_every_command_ends(serve, seed):
    history = History(seed, serve)
    history.play(steps=60)
    history.settle()
