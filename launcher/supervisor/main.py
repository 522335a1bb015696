"""Runs a server, or its preflight alone, and leaves no process behind however that ends."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher.config import Config
from launcher.logs.sink import Sink
from launcher.supervisor.announce import Narrator
from launcher.supervisor.processes.children import Family
from launcher.supervisor.processes.reactor import Reactor
from launcher.supervisor.rundir import run_directory
from launcher.supervisor.supervisor import BUSY_TICK, Server
from launcher.supervisor.units.base import Context
from launcher.supervisor.units.services import Preflight
from shard_proto.v1.control_pb2 import PreflightResult, Setup


def serve(config: Config, reread: Callable[[], Config], sink: Sink) -> None:
    with supervision(config, sink) as (context, run):
        Server(context, reread, run, Narrator(sink)).run()


def check(config: Config, hardware_json: str, sink: Sink) -> PreflightResult:
    with supervision(config, sink) as (context, run):
        setup = Setup(
            config_json=config.model_dump_json(), run_directory=str(run), hardware_json=hardware_json, check_only=True
        )
        job, narrator, reactor = Preflight(context, setup), Narrator(sink), context.family.reactor
        while job.result is None:
            job.poll()
            if job.error:
                raise job.error
            if reactor.signals:
                raise SystemExit(128 + signal.Signals(reactor.signals[0]))
            narrator.follow([child for child in job.children if context.now - child.phase_began > 1], context.now)
            reactor.turn(BUSY_TICK)
            context.family.observe()
        return job.result


@contextmanager
def supervision(config: Config, sink: Sink) -> Iterator[tuple[Context, Path]]:
    family = Family(Reactor())
    with run_directory() as run:
        try:
            yield Context(config, family), run
        finally:
            sink.show([])
            for child in family.children:
                child.process.kill()
            while family.children:  # each is forgotten by a deadline
                family.reactor.turn(BUSY_TICK)
                family.observe()
