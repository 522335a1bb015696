"""The preflight child: detects the hardware, fetches and checks the models, and reports plans or problems."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from launcher.cluster.connect import node_resources
from launcher.config import Config
from launcher.config.schema import ModelConfig
from launcher.errors import StartError
from launcher.host.hardware import Hardware
from launcher.preflight.ask_python import ChildInterpreter
from launcher.preflight.extras import require_extra
from launcher.preflight.hardware import detect_hardware
from launcher.preflight.model.config_only import holds_only_a_config
from launcher.preflight.model.inspect import InspectedModel, ModelInspector
from launcher.preflight.plan import reload_room
from launcher.preflight.plan.builder import PlanBuilder
from launcher.preflight.plan.cluster import plan_cluster
from launcher.preflight.plan.devices import choose_devices
from launcher.preflight.plan.make import begin_plan, plan_alone
from launcher.preflight.plan.placement.place import place_models
from launcher.preflight.plan.placement.running import Running
from launcher.preflight.problems import Problems
from launcher.preflight.workers import check_commands, pin_gpus
from shard_proto.child import EXIT_TEMPORARY, SupervisorLink
from shard_proto.progress import Phase, Progress
from shard_proto.v1.control_pb2 import Plan, PlannedModel, PreflightResult, Report, Setup


def main(supervisor: SupervisorLink) -> None:
    setup = supervisor.wait_for_order().setup
    result = check(setup, supervisor.progress, supervisor.report)
    supervisor.report(Report(preflight_result=result))


def check(setup: Setup, progress: Progress, report: Callable[[Report], None] = lambda _: None) -> PreflightResult:
    return _PreflightRun(setup, progress, report).run()


@dataclass
class _CheckedModel:
    """What is known of one model so far."""

    name: str
    problems: Problems
    inspected: InspectedModel | None = None
    builder: PlanBuilder | None = None  # if it is to be placed on this host
    plan: Plan | None = None

    def outcome(self) -> PlannedModel:
        if self.problems:
            return PlannedModel(name=self.name, problems=self.problems.all, exit_code=self.problems.exit_code)
        assert self.plan
        assert self.inspected
        self.plan.warnings.extend(self.inspected.warnings)
        self.plan.notes.extend(self.inspected.notes)
        return PlannedModel(name=self.name, plan=self.plan)


class _PreflightRun:
    """The steps of preflight, and what they have found so far."""

    def __init__(self, setup: Setup, progress: Progress, report: Callable[[Report], None]) -> None:
        self._setup = setup
        self._progress = progress
        self._report = report
        self._config = Config.model_validate_json(setup.config_json)
        self._interpreter = ChildInterpreter(progress, self._config.supervisor.startup_stall_timeout)
        self._is_reload = setup.HasField("running")
        self._nodes: Sequence[Mapping[str, float]] | None = None  # of a cluster
        self._problems = Problems()  # that stop everything
        self._result = PreflightResult()

    def run(self) -> PreflightResult:
        with self._problems.recording():
            self._run_steps()
        self._result.problems.extend(self._problems.all)
        self._result.exit_code = self._problems.exit_code
        return self._result

    def _run_steps(self) -> None:
        self._progress.enter(Phase.PROBING)
        given_facts = json.loads(self._setup.hardware_json or "{}")
        wants_only_hardware = not (self._config.models or self._config.worker)  # as `launcher check` may
        for_shards = self._config.has_local_shards or wants_only_hardware
        detected = detect_hardware(given_facts, self._interpreter, for_shards=for_shards)
        # A reload plans as if the running generation had given its memory back.
        hardware = reload_room.without_running(detected, self._setup.running) if self._is_reload else detected
        self._result.hardware_json = hardware.model_dump_json()

        self._progress.enter(Phase.CHECKING)
        self._check_tracing()
        worker_gpus = self._check_workers(hardware)
        hardware = _with_retired(hardware, self._setup.retired_gpus)
        if self._problems and self._config.serves_several and not self._setup.check_only:  # before any download
            return
        files = zip(self._config.models, self._setup.tokenizer_files, strict=True)
        models = [self._check_model(model, Path(file), hardware, worker_gpus) for model, file in files]
        if self._config.has_local_shards:
            self._place(models, hardware, detected)
        elif self._setup.running.models:
            # A cluster is seldom twice the size that it needs.
            bundles = [replica.devices[0] for model in models if model.plan for replica in model.plan.replicas]
            self._result.crowded.extend(dict.fromkeys(bundles))
        self._result.models.extend(model.outcome() for model in models)

    def _check_tracing(self) -> None:
        if self._config.log.otlp_endpoint:
            with self._problems.recording():
                require_extra("tracing", "opentelemetry.exporter.otlp.proto.http", "log.otlp_endpoint")

    def _check_workers(self, hardware: Hardware) -> set[str]:
        """Returns the UUIDs of the GPUs that belong to workers."""
        with self._problems.recording():
            check_commands(self._config.worker)
        with self._problems.recording():
            return pin_gpus(self._config.worker, hardware, self._setup.running, self._result)
        return set()

    def _check_model(
        self, model: ModelConfig, tokenizer_file: Path, hardware: Hardware, worker_gpus: set[str]
    ) -> _CheckedModel:
        is_one_of_several = self._config.serves_several
        checked = _CheckedModel(model.name, Problems(records_bugs=True) if is_one_of_several else self._problems)
        if is_one_of_several:
            self._report(Report(inspecting=model.name))
        with checked.problems.recording():
            if model.name in self._setup.hopeless_models:
                raise StartError(self._setup.hopeless_models[model.name], exit_code=EXIT_TEMPORARY)
            self._progress.enter(Phase.CHECKING)
            if self._config.cluster.ray_address:
                self._check_for_cluster(checked, self._config.only(model), tokenizer_file)
            else:
                self._check_for_this_host(checked, self._config.only(model), tokenizer_file, hardware, worker_gpus)
        if is_one_of_several:
            self._report(Report(inspecting=""))
        return checked

    def _check_for_cluster(self, checked: _CheckedModel, config: Config, tokenizer_file: Path) -> None:
        """The head needs no weights: each node downloads them, and makes a plan of its own."""
        require_extra("ray", "ray", "[cluster]")
        if self._nodes is None:
            self._nodes = node_resources(str(config.cluster.ray_address))
        if checked.problems:
            return
        inspector = ModelInspector(config, self._interpreter, self._progress, checked.problems)
        model = checked.inspected = inspector.inspect(tokenizer_file, weights=False)
        checked.plan = plan_cluster(model.config, model.spec, self._nodes)
        checked.plan.model.CopyFrom(model.plan)

    def _check_for_this_host(
        self, checked: _CheckedModel, config: Config, tokenizer_file: Path, hardware: Hardware, worker_gpus: set[str]
    ) -> None:
        with checked.problems.recording():
            choose_devices(config.shards, hardware, worker_gpus)
        # The problems so far should not wait for a download. Only `launcher check` goes on, to list them all.
        if checked.problems and not self._setup.check_only:
            return
        inspector = ModelInspector(config, self._interpreter, self._progress, checked.problems)
        is_for_another_machine = self._setup.check_only and self._setup.hardware_json
        if is_for_another_machine and holds_only_a_config(Path(str(config.model.id))):
            model = inspector.imagine()
        else:
            model = inspector.inspect(tokenizer_file, weights=True)
        assert model.catalog
        builder = begin_plan(model.config, hardware, model.catalog, worker_gpus, model.vision, self._progress.advance)
        builder.plan.model.CopyFrom(model.plan)
        checked.inspected = model
        if not checked.problems:
            checked.builder = builder
        else:  # It takes no room from the others, but its operator should learn if it would not fit anyway.
            plan_alone(builder)

    def _place(self, models: Sequence[_CheckedModel], hardware: Hardware, detected: Hardware) -> None:
        builders = {model.name: model.builder for model in models if model.builder}
        placement = place_models(self._config, hardware, builders, self._running(detected))
        for model in models:
            model.plan = placement.plans.get(model.name)
            if error := placement.errors.get(model.name):
                with model.problems.recording():
                    raise error
        self._result.capacity.update(placement.capacity)
        self._result.crowded.extend(placement.crowded)

    def _running(self, detected: Hardware) -> Running:
        setup = self._setup
        config = Config.model_validate_json(setup.running_config_json or "{}")
        return Running(config, setup.running, setup.loaded_models, detected)


def _with_retired(hardware: Hardware, reasons: Mapping[str, str]) -> Hardware:
    """A card that the supervisor has retired stays so, even if the driver answers for it."""
    gpus = [gpu.model_copy(update={"retired_after": reasons.get(gpu.uuid)}) for gpu in hardware.gpus]
    return hardware.model_copy(update={"gpus": gpus})
