"""Keeps the running workers in line with the config."""

from collections.abc import Collection, Sequence

from launcher.config.schema import SupervisorConfig
from launcher.errors import StartError
from launcher.supervisor.recovery import restart_policy
from launcher.supervisor.recovery.gpu_health import GpuHealth
from launcher.supervisor.units.host import Host
from launcher.supervisor.units.router_use import RouterUse
from launcher.supervisor.units.worker import Worker, WorkerSpec


class Workers:
    def __init__(self, host: Host) -> None:
        self.all: list[Worker] = []
        self.loaded: set[str] = set()  # of those that load on demand, the ones that are to run
        self._host = host

    @property
    def running(self) -> bool:
        return any(worker.has_processes for worker in self.all)

    @property
    def any_ready(self) -> bool:
        return any(worker.ready for worker in self.all)

    def named(self, name: str) -> Worker | None:
        return next((worker for worker in self.all if worker.name == name), None)

    def settled(self, configured: Sequence[WorkerSpec], ignored: Sequence[WorkerSpec] = ()) -> bool:
        """Whether exactly the wanted ones are there, and each of them that is not ignored is up or has ended."""
        wanted = self._wanted(configured)
        present = [worker for worker in self.all if not _is_being_unloaded(worker, configured)]
        if len(present) != len(wanted):
            return False
        if any(worker.is_leaving or worker.spec not in wanted for worker in present):
            return False
        return all(worker.settled or worker.spec in ignored for worker in present)

    def error(self, ignored: Sequence[WorkerSpec] = ()) -> StartError | None:
        """Why the first of them that has given up did so."""
        for worker in self.all:
            if worker.error and not worker.is_leaving and worker.spec not in ignored:
                return worker.error
        return None

    def forget_failed(self) -> None:
        """Gives those that have given up a new start, if they are still wanted."""
        self.loaded -= {worker.name for worker in self.all if worker.error}
        self.all = [worker for worker in self.all if not worker.error]

    def terminate(self, sparing: Collection[str] = ()) -> None:
        for worker in self.all:
            if worker.name not in sparing:
                worker.terminate()

    def poll(
        self,
        configured: Sequence[WorkerSpec],
        limits: SupervisorConfig,
        gpu_health: GpuHealth,
        use: RouterUse,
        *,
        stopping: bool,
    ) -> None:
        """Unchanged ones are left alone. Those that a reload ends go before any new one starts, for their ports' sake.

        While the server stops, one starts only for the requests that wait for it.
        """
        wanted = self._wanted(configured)
        for worker in self.all:
            worker.reconfigure(limits, gpu_health)
            if worker.is_leaving or worker.spec not in wanted:
                _let_go(worker, use)
            if use.has_answered(worker.name, worker.pid):
                worker.tell_policy(restart_policy.FinishedRequest())
            worker.poll(may_start=not stopping or use.is_awaited(worker.name))
            if worker.exited and not worker.is_leaving:
                self.loaded.discard(worker.name)  # the next request starts it again
        if stopping:
            wanted = [spec for spec in wanted if use.is_awaited(spec.config.name)]
        self.all = [worker for worker in self.all if not _can_be_forgotten(worker, stopping=stopping)]
        if any(worker.is_leaving and worker.spec not in configured for worker in self.all):
            return
        present = [worker.spec for worker in self.all]
        self.all += [Worker(self._host, spec, limits, gpu_health) for spec in wanted if spec not in present]

    def _wanted(self, configured: Sequence[WorkerSpec]) -> list[WorkerSpec]:
        return [spec for spec in configured if spec.config.load == "start" or spec.config.name in self.loaded]


def _can_be_forgotten(worker: Worker, *, stopping: bool) -> bool:
    """During a drain the others stay in /status, but a request may yet need one on demand to start again."""
    has_ended = worker.terminating and not worker.has_processes
    return has_ended and (not stopping or worker.spec.config.load == "demand")


def _is_being_unloaded(worker: Worker, configured: Sequence[WorkerSpec]) -> bool:
    return worker.is_leaving and worker.spec.config.load == "demand" and worker.spec in configured


def _let_go(worker: Worker, use: RouterUse) -> None:
    """A routed one is closed to new requests in one turn, and terminated in a later one, once it has none."""
    has_no_requests = worker.is_leaving and use.follows_intake and not use.is_busy(worker.name)
    if has_no_requests or not worker.is_routed or not worker.children:
        worker.terminate()
    worker.is_leaving = True
