"""The real supervisor, on a fake clock and with fake children."""

import errno
import itertools
import signal
from collections import deque
from types import SimpleNamespace

from launcher.config import Config
from launcher.host.hardware import Hardware
from launcher.supervisor import keeper
from launcher.supervisor.incidents.oom import OomWatch
from launcher.supervisor.ports import Ports
from launcher.supervisor.processes.clock import Clock
from launcher.supervisor.startup_log import StartupLog
from launcher.supervisor.supervisor import Supervisor
from launcher.supervisor.units.host import Host
from shard_proto.v1.control_pb2 import FileIdentity, ModelPlan, Plan, PreflightResult, ReplicaId, ReplicaPlan, View
from tests.launcher.supervisor.fake_processes import BY_ENTRY, FakeWorker
from tests.support.hardware import machine

STALL_TIMEOUT = 2
STARTUP_STALL_TIMEOUT = 4
BACKENDS = ("cpu", "sdpa", "reference")
ISAS = ("avx512", "avx2", "baseline")
_HARDWARE_JSON = Hardware.model_validate(machine()).model_dump_json()
_PATIENCE = 60  # seconds on the fake clock
_DEFAULTS = {
    "model.id": "some/model",
    "server.http_port": 0,
    "shards.replicas": 1,
    "shards.tensor_parallel": 1,
    "supervisor.spares": 0,
    "supervisor.stall_timeout": STALL_TIMEOUT,
    "supervisor.startup_stall_timeout": STARTUP_STALL_TIMEOUT,
}


def make_config(settings=None, workers=(), models=()):
    """With `workers`, there is a model only if the settings name one. `models` are tables to use in its place."""
    values = {**_DEFAULTS, **(settings or {})}
    if workers and "model.id" not in (settings or {}):
        del values["model.id"]
    tables = {"worker": list(workers)}
    for name, value in values.items():
        section, key = name.split(".")
        tables.setdefault(section, {})[key] = value
    if models:
        tables["model"] = list(models)
    return Config.model_validate(tables)


def model(name, **keys):
    """A `[[model]]` table."""
    return {"id": f"some/{name}", "served_name": name, **keys}


def worker(name, program="serve", **keys):
    """A `[[worker]]` table. `FakeWorker` says what each program does."""
    return {"name": name, "command": [program], "ready_log": "up", **keys}


class FakeReactor:
    def __init__(self, step_processes):
        self.real_time = 0.0
        self.clock = Clock(lambda: self.real_time)
        self.signals = deque()
        self.threads_hang = False
        self._step_processes = step_processes
        self._watchers = {}

    def watch(self, descriptor, on_readable):
        self._watchers[descriptor] = on_readable

    def unwatch(self, descriptor):
        self._watchers.pop(descriptor, None)

    def run_in_thread(self, work):
        if not self.threads_hang:
            work()

    def wait(self, timeout):
        self.real_time += timeout
        self.clock.tick()
        self._step_processes()
        for on_readable in list(self._watchers.values()):
            on_readable()


class FakeCgroups:
    kills = 0

    def oom_kills(self):
        return self.kills

    def memory_limit(self):
        return 900_000_000

    def memory_peak(self):
        return None


class FakeServer:
    """Time passes only in the methods whose names begin with `run`."""

    def __init__(self, config, folder, log):
        self.view = View()  # the latest that a router has read
        self.started = []  # every process so far, oldest first
        self.setups = []  # that preflight has been given
        self.cgroups = FakeCgroups()
        self.reactor = FakeReactor(self._step_processes)

        # A test may change these at any time.
        self.faults = {}  # by role: a function that is given each such process after each of its steps
        self.can_spawn = True
        self.gpus = 0  # the replicas take the first ones, and the rest stand by
        self.crowded = []  # the devices that have no room for two generations
        self.problems = []  # that preflight finds
        self.model_problems = {}  # by name, one that it finds with one of several models
        self.fatal_model = None  # the name of one that crashes it
        self.capacity = {}  # by device, for how many shards it has room
        self.edit_plan = lambda plan: None
        self.free_nodes = []
        self.weights = FileIdentity(path="weights", checksum=1, stride=1)  # as preflight finds them

        self._config = config  # what a reload reads; an exception is raised
        self._log = log
        self._command_ids = map(str, itertools.count())
        self._host = Host(config, folder, self.reactor, self._spawn, OomWatch(self.cgroups))
        startup_log = StartupLog(SimpleNamespace(animated=False))
        self._supervisor = Supervisor(self._host, Ports(config.server), self._read_config, startup_log)

    @property
    def now(self):
        return self.reactor.clock.now

    @property
    def status(self):
        return self.view.status

    @property
    def open_generation(self):
        """That the first model's new requests get; with 0, they wait."""
        destination = self.view.intake.destinations[0]
        return destination.generation if destination.is_open else 0

    @property
    def stopped(self):
        return self._supervisor.stopped

    @property
    def router(self):
        (router,) = self.living("router")
        return router

    def living(self, role):
        return [process for process in self.started if process.role == role and not process.gone]

    def shards(self, generation=None):
        """Those that live and have an assignment."""
        assigned = [shard for shard in self.living("shard") if shard.assignment]
        return [shard for shard in assigned if generation in (None, shard.generation)]

    def shard(self, replica=0, rank=0):
        place = (replica, rank)
        (shard,) = [each for each in self.shards() if (each.assignment.replica, each.assignment.rank) == place]
        return shard

    def shards_of(self, name):
        return [shard for shard in self.shards() if shard.assignment.plan.model.name == name]

    def states(self):
        """By name, of the models and the workers."""
        return {each.name: each.state for each in [*self.status.models, *self.status.workers]}

    def destination(self, name):
        (found,) = [each for each in self.view.intake.destinations if each.name == name]
        return found

    def spares(self):
        return [shard for shard in self.living("shard") if not shard.assignment]

    def events(self, name):
        return [event for event in self._log if event["event"] == name]

    def incidents(self, field=None):
        incidents = self.events("incident")
        return [incident[field] for incident in incidents] if field else incidents

    def signal(self, number):
        self.reactor.signals.append(number)

    def write_config(self, config):
        self._config = config

    def reload(self, config):
        self.write_config(config)
        self.signal(signal.SIGHUP)

    def replica_states(self):
        return [replica.state for replica in self.status.replicas]

    def give(self, action, replica=None, **fields):
        """Has the router pass on an operator's command. Returns its id."""
        request = {"id": next(self._command_ids), "action": action, "replica": replica, **fields}
        self.router.report(command=request)
        return request["id"]

    def command(self, command_id):
        return next((each for each in self.status.commands if each.id == command_id), None)

    def run_until_ended(self, command_id):
        self.run_until(lambda: self.command(command_id) and self.command(command_id).state != "running")
        return self.command(command_id)

    def run_command(self, action, replica=None):
        return self.run_until_ended(self.give(action, replica))

    def finish_a_request(self, replica=0):
        self.router.report(request_finished=ReplicaId(generation=self.status.generation, index=replica))
        self.run_for(0.1)

    def start(self):
        self._supervisor.start()

    def run_until(self, condition):
        """Returns how many seconds that took."""
        began = self.now
        while not condition():
            assert not self.stopped, f"the server has stopped: {self._supervisor.error}"
            assert self.now - began < _PATIENCE, f"it never came about: {self.status}"
            self._supervisor.turn()
        return self.now - began

    def run_for(self, seconds):
        deadline = self.now + seconds
        self.run_until(lambda: self.now >= deadline)

    def run_until_ready(self):
        self._supervisor.turn()  # so that the view is a fresh one
        self.run_until(lambda: self.status.state == "ready" and self.events("ready"))
        return self

    def run_until_event(self, name):
        """Returns the next such event of the log."""
        count = len(self.events(name))
        self.run_until(lambda: len(self.events(name)) > count)
        return self.events(name)[count]

    def run_until_incident(self):
        return self.run_until_event("incident")

    def run_until_recovered(self):
        """Returns the next incident, once all is well again."""
        incident = self.run_until_incident()
        self.run_until_ready()
        return incident

    def run_until_stopped(self):
        """Returns the error that the launcher would exit with, if any."""
        self.run_until(lambda: self.stopped)
        return self._supervisor.error

    def close(self):
        self.faults.clear()
        self._host.kill_children()
        for process in self.started:
            process.die(signal.SIGKILL)

    def preflight_result(self, config):
        if self.problems:
            return PreflightResult(problems=self.problems, exit_code=78)
        result = PreflightResult(crowded=self.crowded, capacity=self.capacity)
        if self.gpus:
            result.hardware_json = _HARDWARE_JSON
        for model in config.models:
            if problem := self.model_problems.get(model.name):
                result.models.add(name=model.name, problems=[problem], exit_code=78)
            else:
                result.models.add(name=model.name, plan=self._plan(config.only(model)))
        for each in config.worker:
            if each.gpus:
                result.worker_gpus[each.name].devices.extend(f"GPU-{index}" for index in each.gpus)
        return result

    def _plan(self, config):
        plan = Plan(
            model=ModelPlan(name=config.model.name, folder=config.model.id, weights=[self.weights]),
            device="cuda" if self.gpus else "cpu",
            replicas=self._plan_replicas(config.shards),
            cpu_isas=ISAS if config.shards.cpu_isa == "auto" else [config.shards.cpu_isa],
            bundle={"CPU": 1} if config.cluster.ray_address else None,
        )
        self.edit_plan(plan)
        return plan

    def _plan_replicas(self, shards):
        ranks = shards.tensor_parallel
        needed = shards.replicas * ranks
        indexes = range(self.gpus) if shards.gpus == "auto" or not self.gpus else shards.gpus
        devices = [f"GPU-{index}" for index in indexes] or ["cpu"] * needed
        return [
            ReplicaPlan(
                devices=devices[first : first + ranks],
                backends=BACKENDS,
                standby=devices[needed:],
                claim_bytes=1 if self.capacity else 0,
            )
            for first in range(0, needed, ranks)
        ]

    def _read_config(self):
        if isinstance(self._config, Exception):
            raise self._config
        return self._config

    def _spawn(self, _reactor, command, on_lines):
        if not self.can_spawn:
            raise OSError(errno.EAGAIN, "Resource temporarily unavailable")
        kind = FakeWorker if command.arguments[0] == keeper.WORKER_FLAG else BY_ENTRY[command.arguments[-1]]
        process = kind(self, command, on_lines)
        self.started.append(process)
        return process

    def _step_processes(self):
        for process in self.started:
            if not process.gone:
                process.step()
            if not process.gone and process.role in self.faults:
                self.faults[process.role](process)


def in_phase(phase, action, *, times=None, generation=None):
    """A fault that does something to each process that gets to this phase, or to only so many of them."""
    victims = []

    def fault(process):
        if process.phase != phase or process in victims or len(victims) == times:
            return
        if generation is None or process.generation == generation:
            victims.append(process)
            action(process)

    return fault


def hang(process):
    process.hung = True
