"""Stand-ins for the supervisor's children. They use the real channel, progress page and stack file, but no process."""

import os
import signal
import socket
from collections import deque

from launcher.config import Config
from launcher.supervisor.processes.process import Exit
from shard_proto.boot import DUMP_SIGNAL, Descriptor
from shard_proto.channel import Channel
from shard_proto.progress import Phase, Progress
from shard_proto.v1.control_pb2 import Failure, NodeView, Order, Report, Route, RouterGenerations, StepMemory
from shard_proto.v1.inference_pb2 import ReplicaStatus


class FakeProcess:
    """Has the interface of `Process`. It takes one step each time that the supervisor waits."""

    def __init__(self, server, command, on_lines):
        self.pid = 1000 + len(server.started)
        self.exit = None
        self.gone = False
        self.killed_at = None
        self.tail = deque()

        self.environment = command.environment
        self.started_at = server.now
        self.signals = []
        self.hung = False
        self.stopped = False  # as by SIGSTOP
        self.seconds_to_die = 0  # after SIGKILL
        self._server = server
        self._on_lines = on_lines

    def step(self):
        if self.killed_at is not None:
            if self._server.now - self.killed_at >= self.seconds_to_die:
                self.die(signal.SIGKILL)
        elif not (self.hung or self.stopped):
            self._work()

    def die(self, number):
        self._end(Exit(signal=number, code=None))

    def exit_with(self, code):
        self._end(Exit(signal=None, code=code))

    def print(self, line):
        self.tail.append(line)
        self._on_lines([line])

    def _work(self):
        raise NotImplementedError

    def _end(self, end):
        if not self.gone:
            self.exit = end
            self.gone = True

    # The rest is what the supervisor calls.

    def send_signal(self, number):
        self.signals.append(number)

    def kill(self):
        if self.killed_at is None:
            self.killed_at = self._server.now

    def read_all_output(self):
        pass

    def is_stopped(self):
        return self.stopped

    def describe(self):
        return ["main thread stopped" if self.stopped else "main thread sleeping"]


class FakeWorker(FakeProcess):
    """Its command is one word: `true` and `false` exit at once, `mute` only sleeps, and any other prints `up`."""

    role = "worker"

    def __init__(self, server, command, on_lines):
        super().__init__(server, command, on_lines)
        self.program = command.arguments[-1]
        self.obeys_sigterm = True
        self.bytes_read = 0
        self.wake_ups = 0

    def _work(self):
        if self.obeys_sigterm and signal.SIGTERM in self.signals:
            self.die(signal.SIGTERM)
        elif self.program in ("true", "false"):
            self.exit_with(0 if self.program == "true" else 1)
        elif self.program != "mute" and not self.tail:
            self.print("up")

    def bytes_moved(self):
        return self.bytes_read

    def main_thread_activity(self):
        return self.wake_ups

    def holds_any_socket(self, _inodes):
        return True

    def python_pids(self):
        return []


class _OwnProcess(FakeProcess):
    """One that speaks the supervisor's protocol."""

    def __init__(self, server, command, on_lines):
        super().__init__(server, command, on_lines)
        self.progress = Progress.map(command.descriptors[Descriptor.PROGRESS])
        self.progress.enter(Phase.IMPORTING)
        self._stack_file = os.dup(command.descriptors[Descriptor.STACKS])
        self._channel = Channel(socket.socket(fileno=os.dup(command.descriptors[Descriptor.CONTROL])), Order)

    @property
    def phase(self):
        return self.progress.phase

    def report(self, **fields):
        self._channel.send(Report(**fields))

    def fail(self, cause, exit_code=0):
        """Reports a failure and exits, as a child does after an exception."""
        self.report(failure=Failure(cause=cause, summary="it went wrong", exit_code=exit_code))
        self.exit_with(1)

    def crash_in(self, file, number=signal.SIGSEGV):
        os.write(self._stack_file, f'Current thread 0x1:\n  File "{file}", line 7 in run\n'.encode())
        self.die(number)

    def send_signal(self, number):
        super().send_signal(number)
        if number == DUMP_SIGNAL and not self.gone:
            os.write(self._stack_file, f"the stack of {self.pid}".encode())

    def _work(self):
        self.progress.advance()
        for order in self._channel.receive():
            self._obey(order)

    def _obey(self, order):
        pass

    def _become_ready(self):
        if self.phase != Phase.SERVING:
            self.progress.enter(Phase.SERVING)
            self.report(ready=True)

    def _end(self, end):
        if not self.gone:
            self._channel.socket.close()
            os.close(self._stack_file)
        super()._end(end)


class FakePreflight(_OwnProcess):
    role = "preflight"

    def _work(self):
        if self.phase == Phase.IMPORTING:
            self.progress.enter(Phase.PROBING)
        elif self.phase == Phase.PROBING:
            self.progress.enter(Phase.DOWNLOADING)
        else:
            super()._work()

    def _obey(self, order):
        config = Config.model_validate_json(order.setup.config_json)
        self._server.setups.append(order.setup)
        if self._server.fatal_model and self._server.fatal_model not in order.setup.hopeless_models:
            self.report(inspecting=self._server.fatal_model)
            self.die(signal.SIGSEGV)
            return
        self._server.model_problems |= order.setup.hopeless_models
        self.report(preflight_result=self._server.preflight_result(config))
        self.exit_with(0)


class FakeShard(_OwnProcess):
    """It enters one phase with each step."""

    role = "shard"
    assignment = None
    preloaded = ()

    @property
    def generation(self):
        return self.assignment.plan.generation if self.assignment else None

    def _work(self):
        super()._work()
        if not self.assignment:
            self.progress.enter(Phase.WAITING)
        elif self.phase < Phase.WARMING_UP:
            self.progress.enter(Phase(max(self.phase + 1, Phase.OPENING_DEVICE)))
        elif self.phase == Phase.WARMING_UP:
            if self.assignment.plan.device == "cuda":
                self.report(step_memory=StepMemory(kept=1 + self.assignment.rank))
            if self.assignment.rank == 0:
                self.report(listening=Route(endpoint=f"endpoint of {self.pid}"))
            self._become_ready()

    def _obey(self, order):
        if order.preload:
            self.preloaded += (order.preload,)
        else:
            self.assignment = order.assignment


class FakeRouter(_OwnProcess):
    role = "router"

    def __init__(self, server, command, on_lines):
        super().__init__(server, command, on_lines)
        self.config = None
        self.loaded = []
        self.unloadable = {}
        self.requests = set()  # the generations that have any
        self.awaited = set()  # these two name destinations
        self.busy = set()
        self.busy_replicas = set()  # the ids of those that have requests
        self._let_in_to = {}
        self._view = None
        self._reported = None

    def _work(self):
        super()._work()
        view = self._view
        if view is None:
            return
        if self.loaded or not self.config.model.id or not self.config.is_plain:
            self._become_ready()
        self._report_emptied(view)
        open_ones = [destination for destination in view.intake.destinations if destination.is_open]
        for destination in open_ones:
            if destination.name in self.awaited:
                self.awaited.remove(destination.name)
                self.busy.add(destination.name)
                self._let_in_to[destination.name] = destination.generation
        generations = {each.generation for each in open_ones} | {self._let_in_to.get(name, 0) for name in self.busy}
        in_use = sorted((generations | self.requests) - {0})
        generations = RouterGenerations(
            serial=view.intake.serial,
            loaded=self.loaded,
            in_use=in_use,
            unloadable=self.unloadable,
            busy=sorted(self.busy),
            awaited=sorted(self.awaited),
        )
        if generations != self._reported:
            self._reported = generations
            self.report(router_generations=generations)
        is_drained = view.abort_reason or (view.refuse_requests and not (self.requests or self.busy or self.awaited))
        if is_drained and not view.workers_remain:
            self.exit_with(0)

    def _report_emptied(self, view):
        for route in view.routes:
            if route.is_closed and route.endpoint and route.id not in self.busy_replicas:
                self.report(emptied=route.replica)

    def _obey(self, order):
        if order.HasField("setup"):
            if self.config is None:
                self.progress.enter(Phase.WAITING)
            self.config = Config.model_validate_json(order.setup.config_json)
        elif order.HasField("plan"):
            self.loaded.append(order.plan.generation)
        else:
            self._view = order.view
            self._server.view = order.view


class FakeHelper(_OwnProcess):
    role = "helper"
    generations = ()

    def _obey(self, order):
        self.generations = [plan.generation for plan in order.models.plans]
        self._become_ready()


class FakeMonitor(_OwnProcess):
    role = "monitor"
    gpus = ()

    def _obey(self, order):
        self.gpus = [gpu for replica in order.plan.replicas for gpu in replica.devices]
        self._become_ready()


class FakePlacer(_OwnProcess):
    """It takes one of the server's free nodes as soon as there is one, and gives it back when it ends."""

    role = "placer"
    node = None

    def lose_node(self, cause):
        self.node = None
        self.fail(cause)

    def _work(self):
        super()._work()
        if self.node or not self._server.free_nodes:
            return
        self.node = self._server.free_nodes.pop(0)
        self.progress.enter(Phase.SERVING)
        self.report(node=NodeView(replica=ReplicaStatus(node=self.node), route=Route(endpoint=self.node)))

    def _end(self, end):
        if self.node and not self.gone:
            self._server.free_nodes.append(self.node)
        super()._end(end)


BY_ENTRY = {
    "launcher.preflight.main:main": FakePreflight,
    "shard.main:main": FakeShard,
    "launcher.router.main:main": FakeRouter,
    "launcher.router.helpers.main:main": FakeHelper,
    "launcher.host.monitor:main": FakeMonitor,
    "launcher.cluster.placer:main": FakePlacer,
}
