"""Runs a server, or its preflight alone, and leaves no process behind however that ends."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from launcher.config import Config
from launcher.history.recorder import Recorder, recording
from launcher.host.cgroup import Cgroups
from launcher.logs.sink import Sink
from launcher.supervisor.incidents.oom import OomWatch
from launcher.supervisor.ports import Ports
from launcher.supervisor.processes import open_files
from launcher.supervisor.processes.memory_file import MemoryFile
from launcher.supervisor.processes.process import Process
from launcher.supervisor.processes.reactor import Reactor
from launcher.supervisor.processes.snapshot import take_snapshot
from launcher.supervisor.rundir import run_directory
from launcher.supervisor.startup_log import StartupLog
from launcher.supervisor.supervisor import Supervisor
from launcher.supervisor.units.host import ClusterNode, Host
from launcher.supervisor.units.preflight import Preflight
from shard_proto.v1.control_pb2 import PreflightResult, Setup

_EXIT_SIGNALLED = 128  # plus the signal's number, as in a shell
_CHECK_SHOWS_PHASES_AFTER = 1.0


def serve(config: Config, read_config: Callable[[], Config], sink: Sink) -> None:
    names = [model.name for model in config.models] + [worker.name for worker in config.worker]
    with (
        recording(config.supervisor.state_dir, config.server.http_port, names) as recorder,
        open_host(config, sink, recorder=recorder) as host,
    ):
        Supervisor(host, Ports(config.server), read_config, StartupLog(sink)).run()


def check(config: Config, hardware_json: str, sink: Sink) -> PreflightResult:
    with open_host(config, sink) as host:
        setup = Setup(
            config_json=config.without_keys().model_dump_json(),
            tokenizer_files=[MemoryFile.create("tokenizer").path for _ in config.models],
            hardware_json=hardware_json,
            check_only=True,
        )
        preflight = Preflight(host, config.supervisor, setup)
        startup_log = StartupLog(sink)
        while preflight.result is None:
            preflight.poll()
            if preflight.error:
                raise preflight.error
            if host.reactor.signals:
                raise SystemExit(_EXIT_SIGNALLED + host.reactor.signals[0])
            slow = [child for child in preflight.children if host.now - child.phase_began > _CHECK_SHOWS_PHASES_AFTER]
            startup_log.show(slow, host.now)
            host.wait()
        return preflight.result


@contextmanager
def open_host(
    config: Config, sink: Sink, node: ClusterNode | None = None, recorder: Recorder | None = None
) -> Iterator[Host]:
    """This machine, with its real clock and real processes. None of them is left after the block."""
    open_files.raise_limit()
    take_snapshot()
    reactor = Reactor()
    with run_directory() as folder:
        host = Host(config, folder, reactor, Process, OomWatch(Cgroups()), node, recorder)
        try:
            yield host
        finally:
            sink.show([])
            host.kill_children()
