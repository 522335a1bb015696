"""All of the launcher's children: starts them, looks at them, and buries them."""

import os
from collections.abc import Mapping

from launcher.supervisor.processes.child import Child
from launcher.supervisor.processes.reactor import Reactor

UNKILLABLE_AFTER = 5.0

_DEFAULTS = {
    "PYTHONUNBUFFERED": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "OPENBLAS_NUM_THREADS": "1",  # NumPy's pool is never used
    "GRPC_VERBOSITY": "ERROR",
}
_LAUNCHER_ONLY = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID", "PYTHONINSPECT", "LAUNCHER_SERVER__API_KEY")


class Family:
    def __init__(self, reactor: Reactor) -> None:
        self.reactor = reactor
        self.children: list[Child] = []

    def spawn(self, role: str, entry: str, settings: Mapping[str, str] = {}, listener: int | None = None) -> Child:
        child = Child(self.reactor, role, entry, self.environment(settings), listener)
        self.children.append(child)
        return child

    def environment(self, settings: Mapping[str, str]) -> dict[str, str]:
        return {**_DEFAULTS, **self.inherited, **settings}

    @property
    def inherited(self) -> dict[str, str]:
        return {name: value for name, value in os.environ.items() if name and name not in _LAUNCHER_ONLY}

    def observe(self) -> None:
        """Forgets a child once it has been killed and is gone, or has shown that it will not go."""
        for child in list(self.children):
            child.observe()
            process = child.process
            if process.killed_at is None:
                continue
            if not process.gone:
                if self.reactor.now - process.killed_at < UNKILLABLE_AFTER:
                    continue
                child.log.error(
                    f"cannot be killed: still there {UNKILLABLE_AFTER:g} s after SIGKILL, so it is stuck in the kernel "
                    "(a device driver or a network file system); going on without it. It may hold memory until a reboot"
                )
            child.close()
            self.children.remove(child)
