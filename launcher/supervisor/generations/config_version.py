"""One numbered reading of the config, with what it needs that belongs to no single model."""

from collections.abc import Iterable

from launcher.config import Config
from launcher.errors import StartError
from launcher.supervisor.processes.memory_file import MemoryFile
from launcher.supervisor.units.base import Unit
from launcher.supervisor.units.gpu_monitor import GpuMonitor
from launcher.supervisor.units.host import Host
from launcher.supervisor.units.preflight import Preflight
from launcher.supervisor.units.worker import WorkerSpec
from shard_proto.v1.control_pb2 import Plan, PreflightResult, Setup


class ConfigVersion:
    def __init__(
        self,
        host: Host,
        config: Config,
        number: int,
        running: "ConfigVersion | None" = None,
        loaded_models: Iterable[str] = (),
    ) -> None:
        """In a reload, `running` is what is being served, whose memory will be free again."""
        self.config = config
        self.number = number  # `generation` in /status
        self.loaded_models = list(loaded_models)  # as preflight is told
        self._host = host
        free_files = host.free_tokenizer_files
        self._tokenizer_files = [
            free_files.pop(0) if free_files else MemoryFile.create("tokenizer") for _ in config.models
        ]
        setup = Setup(
            config_json=config.without_keys().model_dump_json(),
            tokenizer_files=[file.path for file in self._tokenizer_files],
            running=running.preflight_result if running else None,
            running_config_json=running.config.without_keys().model_dump_json() if running else "",
            loaded_models=self.loaded_models,
            retired_gpus=host.devices.retired,
        )
        self.models = {model.name: config.only(model) for model in config.models}  # by name, the config of each
        self.preflight = Preflight(host, config.supervisor, setup)
        host.devices.open(number)
        self.gpu_health = host.devices.health(number)
        self.monitor = GpuMonitor(host, config.supervisor, self.gpu_health)

        self.may_start = False  # for an incoming one: whether its reload has accepted what preflight found
        self.crowded: set[str] = set()  # the devices that lack room for a model's old and new shards together

        # These are empty until preflight has passed, and never change after that.
        self.preflight_result: PreflightResult | None = None
        self.plans: dict[str, Plan] = {}  # by name
        self.refusals: dict[str, StartError] = {}  # for the models that have no plan
        self.capacity: dict[str, int] = {}  # by device; with 0, it is for one tenant at a time
        self.workers: list[WorkerSpec] = []
        self.gpus: set[str] = set()  # of this machine, that its workers and replicas use or may move to

    @property
    def units(self) -> list[Unit]:
        return [self.preflight, self.monitor]

    @property
    def error(self) -> StartError | None:
        """Why preflight will never pass, if so."""
        return self.preflight.error

    def poll(self, *, stopping: bool) -> None:
        self.preflight.poll(may_start=not stopping)
        result = self.preflight.result
        if result and not (self.preflight_result or self.error or stopping):
            self._accept(result)
        self.monitor.watch(self.gpus - self._host.devices.drained)
        self.monitor.poll()

    def close(self) -> None:
        for unit in self.units:
            unit.suspend()
        self._host.devices.close(self.number)
        self._host.free_tokenizer_files.extend(self._tokenizer_files)

    def _accept(self, result: PreflightResult) -> None:
        if result.problems:
            self.preflight.error = StartError(*result.problems, exit_code=result.exit_code)
            return
        self.preflight_result = result
        self.crowded.update(result.crowded)
        for model in result.models:
            if model.problems:
                self.refusals[model.name] = StartError(*model.problems, exit_code=model.exit_code)
            else:
                self.plans[model.name] = model.plan
        pinned = {name: tuple(gpus.devices) for name, gpus in result.worker_gpus.items()}
        self.workers = [WorkerSpec(worker, pinned.get(worker.name)) for worker in self.config.worker]
        workers_gpus = [gpu for gpus in pinned.values() for gpu in gpus]
        self.capacity = dict.fromkeys([*result.crowded, *workers_gpus], 0) | dict(result.capacity)
        self.gpus.update(workers_gpus)
        for plan in self.plans.values():
            if plan.device == "cuda" and not plan.bundle:
                self.gpus.update(gpu for replica in plan.replicas for gpu in (*replica.devices, *replica.standby))
