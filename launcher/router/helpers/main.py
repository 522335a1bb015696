"""The helper's process. It only loads tokenizers, forks and reaps, so no request can stall it or make it grow."""

import faulthandler
import gc
import logging
import os
import resource
import select
import signal
import socket
import struct
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

# These are imported once here, so that no fork has to.
import launcher.router.api.anthropic.bodies
import launcher.router.api.grpc.messages
import launcher.router.api.openai.bodies
import launcher.router.api.responses.bodies
import launcher.router.api.retrieval.bodies
import launcher.router.api.tgi.bodies  # noqa: F401
from launcher.router.helpers import fork
from launcher.router.helpers.messages import OverBudget, Reply, encode
from launcher.router.requests.memory import give_back_memory
from launcher.router.requests.served_model import ServedModel
from shard_proto.boot import Descriptor
from shard_proto.child import SupervisorLink
from shard_proto.progress import IDLE_TICK, Phase
from shard_proto.v1.control_pb2 import Plan, Report

_CREDENTIALS = struct.Struct("iII")  # pid, uid and gid
_NICENESS = 5
_LIKELIEST_OOM_VICTIM = "1000"
# By the signal that ended a fork, what its task did. After any other end, the router tries the task again.
_SIGNAL_MEANINGS: dict[int, str] = {
    fork.TOO_SLOW_SIGNAL: "takes too much processor time",
    signal.SIGABRT: fork.OUT_OF_MEMORY,  # as Rust ends a process whose allocation has failed
    signal.SIGSEGV: "crashes the process that does it",
    signal.SIGBUS: "crashes the process that does it",
    signal.SIGILL: "crashes the process that does it",
}


def main(supervisor: SupervisorLink) -> None:
    _Helper(supervisor).run()


class _Helper:
    def __init__(self, supervisor: SupervisorLink) -> None:
        self._supervisor = supervisor
        self._listener = socket.socket(fileno=Descriptor.SOCKET)
        self._listener.setblocking(False)
        self._models: dict[int, ServedModel] = {}  # by generation
        self._forks: dict[int, socket.socket] = {}  # by pid, the connection of each
        self._wake, waker = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)  # it only has to end the wait

    def run(self) -> NoReturn:
        supervisor = self._supervisor
        self._load(supervisor.wait_for_order().models.plans)
        supervisor.report(Report(ready=True))
        while True:
            supervisor.progress.advance()
            for order in supervisor.orders():
                self._load(order.models.plans)
            self._accept()
            self._wait()
            self._reap()

    def _load(self, plans: Sequence[Plan]) -> None:
        self._supervisor.progress.enter(Phase.LOADING)
        known = self._models
        self._models = {}
        for plan in plans:
            with suppress(Exception):  # the router fails in the same way, and reports it
                self._models[plan.generation] = known.get(plan.generation) or ServedModel(plan)
        has_dropped_one = not known.keys() <= self._models.keys()
        del known
        if has_dropped_one:
            gc.unfreeze()  # a model has cycles, which are never collected while they are frozen
            give_back_memory()
        gc.freeze()  # or a collection in a fork would copy every page
        self._supervisor.progress.enter(Phase.SERVING)

    def _wait(self) -> None:
        """Also ends the forks whose connections the router has closed, whatever they are in the middle of."""
        poller = select.poll()
        for descriptor in (self._wake, self._listener.fileno(), self._supervisor.channel.socket.fileno()):
            poller.register(descriptor, select.POLLIN)
        for connection in self._forks.values():
            poller.register(connection, select.POLLRDHUP)
        ready = dict(poller.poll(IDLE_TICK * 1000))
        if self._wake in ready:
            os.read(self._wake, 4096)
        for pid, connection in self._forks.items():
            if connection.fileno() in ready:
                os.kill(pid, signal.SIGKILL)

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except BlockingIOError:
            return
        _, uid, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
        if uid != os.geteuid():
            connection.close()
        elif pid := os.fork():
            self._forks[pid] = connection
        else:
            self._be_a_fork(connection)

    def _be_a_fork(self, connection: socket.socket) -> NoReturn:
        log = os.fdopen(os.dup(sys.stderr.fileno()), "w")
        try:
            # What a library prints as it runs out of memory says nothing to an operator, and may quote a client.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
            for inherited in (self._listener, self._supervisor.channel.socket, *self._forks.values()):
                inherited.close()
            logging.root.handlers.clear()  # they write to the supervisor's channel
            faulthandler.disable()
            signal.set_wakeup_fd(-1)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.nice(_NICENESS)
            with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
                score.write(_LIKELIEST_OOM_VICTIM)
            with suppress(ConnectionError, EOFError):
                fork.serve(connection, self._models)
        except BaseException:
            traceback.print_exc(file=log)
            log.flush()
        finally:
            os._exit(0)

    def _reap(self) -> None:
        while self._forks:
            pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
            if not pid:
                return
            if os.WIFSTOPPED(status):
                os.kill(pid, signal.SIGKILL)
                continue
            with self._forks.pop(pid) as connection, suppress(OSError):
                if os.WIFSIGNALED(status) and (meaning := _SIGNAL_MEANINGS.get(os.WTERMSIG(status))):
                    connection.send(b"".join(encode(Reply(error=OverBudget(meaning)))), socket.MSG_DONTWAIT)
