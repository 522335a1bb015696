"""All of the launcher's children: starts them, looks at them, and forgets them once they are gone."""

import os
import sys
from collections.abc import Callable, Mapping

from launcher.config.schema import WorkerConfig
from launcher.supervisor import keeper
from launcher.supervisor.processes import open_files
from launcher.supervisor.processes.child import Child
from launcher.supervisor.processes.process import Process, Spawn
from launcher.supervisor.processes.reactor import Reactor
from launcher.supervisor.processes.snapshot import take_snapshot
from launcher.supervisor.processes.worker_child import WorkerChild

UNKILLABLE_AFTER = 5.0

_DEFAULT_ENVIRONMENT = {
    "PYTHONUNBUFFERED": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "OPENBLAS_NUM_THREADS": "1",  # NumPy's pool is never used
    # By default torch's threads spin for milliseconds while they wait, on a core that the thread they wait for may
    # need. This many turns take some tens of microseconds, which still bridges the gap between two kernels.
    "GOMP_SPINCOUNT": "2000",
    "GRPC_VERBOSITY": "ERROR",
}
_LAUNCHER_ONLY = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID", "PYTHONINSPECT", "LAUNCHER_SERVER__API_KEY")


def child_environment(extra_env: Mapping[str, str]) -> dict[str, str]:
    """The whole environment of one of our own children that is started with these variables."""
    same_encoding = {"PYTHONUTF8": "1"} if sys.flags.utf8_mode else {}
    return {**_DEFAULT_ENVIRONMENT, **_inherited_environment(), **same_encoding, **extra_env}


def _inherited_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name and name not in _LAUNCHER_ONLY}


class Children:
    def __init__(self, reactor: Reactor, spawn: Spawn = Process) -> None:
        # A child stays here until it has been killed, even if it has ended by itself, so its evidence can be read.
        self.all: list[Child] = []
        self._reactor = reactor
        self._spawn = spawn

    def start(self, role: str, entry: str, extra_env: Mapping[str, str] = {}, own_socket: int | None = None) -> Child:
        """Starts one of our own processes. `entry` is its `module:function`."""
        # With -P, no local file shadows an import.
        arguments = [sys.executable, "-P", take_snapshot().runner, "shard_proto.boot", entry]
        child = Child(self._reactor, self._spawn, role, arguments, child_environment(extra_env), own_socket)
        self.all.append(child)
        return child

    def start_worker(
        self, config: WorkerConfig, extra_env: Mapping[str, str], stall_timeout: Callable[[], float]
    ) -> WorkerChild:
        environment = {
            "PYTHONUNBUFFERED": "1",
            **_inherited_environment(),
            "PWD": config.cwd,
            keeper.OPEN_FILES_VARIABLE: str(open_files.raise_limit().given),
            **config.env,
            **extra_env,
        }
        child = WorkerChild(self._reactor, self._spawn, config, environment, stall_timeout)
        self.all.append(child)
        return child

    def observe(self) -> None:
        """Notes each child's progress. Forgets one that was killed and is gone, or has shown that it will not go."""
        for child in list(self.all):
            child.observe()
            killed_at = child.process.killed_at
            if killed_at is None:
                continue
            if child.process.gone:
                self._forget(child)
            elif self._reactor.clock.now - killed_at >= UNKILLABLE_AFTER:
                child.log.error(
                    f"cannot be killed: still there {UNKILLABLE_AFTER:g} s after SIGKILL, so it is stuck in the kernel "
                    "(a device driver or a network file system); going on without it. It may hold memory until a reboot"
                )
                self._forget(child)

    def _forget(self, child: Child) -> None:
        child.close()
        self.all.remove(child)
