"""One numbered reading of the config, with what it needs that belongs to no single model."""

from launcher.config import Config
from launcher.errors import StartError
from launcher.supervisor.processes.memory_file import MemoryFile
from launcher.supervisor.units.base import Unit
from launcher.supervisor.units.gpu_monitor import GpuMonitor
from launcher.supervisor.units.host import Host
from launcher.supervisor.units.preflight import Preflight
from launcher.supervisor.units.worker import WorkerSpec
from shard_proto.v1.control_pb2 import Plan, PreflightResult, ReplicaPlan, Setup

# The key of the model in the `[model]` table. It is not the model's id, since a reload may change that.
DEFAULT_MODEL = "default"


class ConfigVersion:
    def __init__(self, host: Host, config: Config, number: int, running: PreflightResult | None = None) -> None:
        """In a reload, `running` is what is being served, whose memory will be free again."""
        self.config = config
        self.number = number  # `generation` in /status
        self._host = host
        free_files = host.free_tokenizer_files
        self._tokenizer_file = free_files.pop(0) if free_files else MemoryFile.create("tokenizer")
        setup = Setup(
            config_json=config.model_dump_json(),
            tokenizer_file=self._tokenizer_file.path,
            generation=number,
            running=running,
            retired_gpus=host.devices.retired,
        )
        self.preflight = Preflight(host, config.supervisor, setup)
        host.devices.open(number)
        self.gpu_health = host.devices.health(number)

        # These are empty until preflight has passed, and never change after that.
        self.preflight_result: PreflightResult | None = None
        self.plans: dict[str, Plan] = {}  # by model key
        self.workers: list[WorkerSpec] = []
        self._monitor: GpuMonitor | None = None

    @property
    def units(self) -> list[Unit]:
        return [self.preflight, self._monitor] if self._monitor else [self.preflight]

    @property
    def error(self) -> StartError | None:
        """Why preflight will never pass, if so."""
        return self.preflight.error

    def poll(self, *, stopping: bool) -> None:
        self.preflight.poll(may_start=not stopping)
        result = self.preflight.result
        if result and not (self.preflight_result or self.error or stopping):
            self._accept(result)
        if self._monitor:
            self._monitor.poll()

    def close(self) -> None:
        for unit in self.units:
            unit.suspend()
        self._host.devices.close(self.number)
        self._host.free_tokenizer_files.append(self._tokenizer_file)

    def _accept(self, result: PreflightResult) -> None:
        if result.problems:
            self.preflight.error = StartError(*result.problems, exit_code=result.exit_code)
            return
        self.preflight_result = result
        if result.HasField("plan"):
            self.plans = {DEFAULT_MODEL: result.plan}
        pinned = {name: tuple(gpus.devices) for name, gpus in result.worker_gpus.items()}
        self.workers = [WorkerSpec(worker, pinned.get(worker.name)) for worker in self.config.worker]
        if watched := self._local_gpus():
            self._monitor = GpuMonitor(self._host, self.config.supervisor, watched, self.gpu_health)

    def _local_gpus(self) -> list[ReplicaPlan]:
        watched = [ReplicaPlan(devices=worker.gpus) for worker in self.workers if worker.gpus]
        for plan in self.plans.values():
            if plan.device == "cuda" and not plan.bundle:
                watched += plan.replicas
        return watched
