"""The preflight child: detects the hardware, fetches and checks the model, and reports a plan or every problem."""

import json
from collections.abc import Mapping
from pathlib import Path

from launcher.cluster.connect import node_resources
from launcher.config import Config
from launcher.host.hardware import Hardware
from launcher.preflight.ask_python import ChildInterpreter
from launcher.preflight.extras import require_extra
from launcher.preflight.hardware import detect_hardware
from launcher.preflight.model.config_only import holds_only_a_config
from launcher.preflight.model.inspect import ModelInspector
from launcher.preflight.plan import reload_room
from launcher.preflight.plan.cluster import plan_cluster
from launcher.preflight.plan.devices import choose_devices
from launcher.preflight.plan.make import make_plan
from launcher.preflight.problems import Problems
from launcher.preflight.workers import check_commands, pin_gpus
from shard_proto.child import SupervisorLink
from shard_proto.progress import Phase, Progress
from shard_proto.v1.control_pb2 import Plan, PreflightResult, Report, Setup


def main(supervisor: SupervisorLink) -> None:
    setup = supervisor.wait_for_order().setup
    result = check(setup, supervisor.progress)
    supervisor.report(Report(preflight_result=result))


def check(setup: Setup, progress: Progress) -> PreflightResult:
    return _PreflightRun(setup, progress).run()


class _PreflightRun:
    """The steps of preflight, and what they have found so far."""

    def __init__(self, setup: Setup, progress: Progress) -> None:
        self._setup = setup
        self._progress = progress
        self._config = Config.model_validate_json(setup.config_json)
        self._interpreter = ChildInterpreter(progress, self._config.supervisor.startup_stall_timeout)
        self._is_reload = setup.HasField("running")
        self._problems = Problems()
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
        detected = detect_hardware(given_facts, self._interpreter, for_shards=self._config.has_local_shards)
        # A reload plans as if the running generation had given its memory back.
        hardware = reload_room.without_running(detected, self._setup.running) if self._is_reload else detected
        self._result.hardware_json = hardware.model_dump_json()

        self._progress.enter(Phase.CHECKING)
        self._check_tracing()
        worker_gpus = self._check_workers(hardware)
        hardware = _with_retired(hardware, self._setup.retired_gpus)
        for model, tokenizer_file in zip(self._config.models, self._setup.tokenizer_files, strict=True):
            problems = Problems() if self._config.serves_several else self._problems
            plan = None
            with problems.recording():
                plan = self._plan(self._config.only(model), Path(tokenizer_file), hardware, worker_gpus, problems)
            planned = self._result.models.add(name=model.name, problems=problems.all, exit_code=problems.exit_code)
            if plan and not problems:
                planned.plan.CopyFrom(plan)
                for running in self._setup.running.models:
                    self._result.crowded.extend(reload_room.crowded(detected, running.plan, plan))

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

    def _plan(
        self, config: Config, tokenizer_file: Path, hardware: Hardware, worker_gpus: set[str], problems: Problems
    ) -> Plan | None:
        inspector = ModelInspector(config, self._interpreter, self._progress, problems)
        if address := config.cluster.ray_address:
            # The head needs no weights: each node downloads them, and makes a plan of its own.
            require_extra("ray", "ray", "[cluster]")
            nodes = node_resources(address)
            if problems:
                return None
            model = inspector.inspect(tokenizer_file, weights=False)
            plan = plan_cluster(model.config, model.spec, nodes)
        else:
            with problems.recording():
                choose_devices(config.shards, hardware, worker_gpus)
            # The problems so far should not wait for a download. Only `launcher check` goes on, to list them all.
            if problems and not self._setup.check_only:
                return None
            is_for_another_machine = self._setup.check_only and self._setup.hardware_json
            if is_for_another_machine and holds_only_a_config(Path(str(config.model.id))):
                model = inspector.imagine()
            else:
                model = inspector.inspect(tokenizer_file, weights=True)
            assert model.catalog
            plan = make_plan(model.config, hardware, model.catalog, worker_gpus, model.vision, self._progress.advance)
        plan.model.CopyFrom(model.plan)
        plan.warnings.extend(model.warnings)
        plan.notes.extend(model.notes)
        return plan


def _with_retired(hardware: Hardware, reasons: Mapping[str, str]) -> Hardware:
    """A card that the supervisor has retired stays so, even if the driver answers for it."""
    gpus = [gpu.model_copy(update={"retired_after": reasons.get(gpu.uuid)}) for gpu in hardware.gpus]
    return hardware.model_copy(update={"gpus": gpus})
