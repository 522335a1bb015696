"""Keeps the running workers in line with the config."""

from collections.abc import Sequence

from launcher.config.schema import SupervisorConfig
from launcher.errors import StartError
from launcher.supervisor.recovery.gpu_health import GpuHealth
from launcher.supervisor.units.host import Host
from launcher.supervisor.units.worker import Worker, WorkerSpec


class Workers:
    def __init__(self, host: Host) -> None:
        self.all: list[Worker] = []
        self._host = host

    @property
    def running(self) -> bool:
        return any(worker.has_processes for worker in self.all)

    @property
    def any_ready(self) -> bool:
        return any(worker.ready for worker in self.all)

    def settled(self, wanted: Sequence[WorkerSpec], ignored: Sequence[WorkerSpec] = ()) -> bool:
        """Whether exactly the wanted ones are there, and each of them that is not ignored is up or has ended."""
        if len(self.all) != len(wanted):
            return False
        if any(worker.terminating or worker.spec not in wanted for worker in self.all):
            return False
        return all(worker.settled or worker.spec in ignored for worker in self.all)

    def error(self, ignored: Sequence[WorkerSpec] = ()) -> StartError | None:
        """Why the first of them that has given up did so."""
        for worker in self.all:
            if worker.error and not worker.terminating and worker.spec not in ignored:
                return worker.error
        return None

    def forget_failed(self) -> None:
        """Gives those that have given up a new start, if they are still wanted."""
        self.all = [worker for worker in self.all if not worker.error]

    def terminate(self) -> None:
        for worker in self.all:
            worker.terminate()

    def poll(
        self, wanted: Sequence[WorkerSpec], limits: SupervisorConfig, gpu_health: GpuHealth, *, stopping: bool
    ) -> None:
        """Unchanged ones are left alone. The others go before any new one starts, which may need their ports."""
        for worker in self.all:
            worker.reconfigure(limits, gpu_health)
            if worker.spec not in wanted:
                worker.terminate()
            worker.poll(may_start=not stopping)
        if stopping:
            return
        self.all = [worker for worker in self.all if not worker.terminating or worker.has_processes]
        if any(worker.terminating for worker in self.all):
            return
        present = [worker.spec for worker in self.all]
        self.all += [Worker(self._host, spec, limits, gpu_health) for spec in wanted if spec not in present]
