"""The preflight child: detects the hardware, fetches and checks the model, and reports a plan or every problem."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from launcher.cluster.connect import node_resources
from launcher.config import Config
from launcher.errors import StartError
from launcher.host.hardware import Hardware
from launcher.preflight.ask_python import ChildInterpreter
from launcher.preflight.extras import require_extra
from launcher.preflight.hardware import detect_hardware
from launcher.preflight.model.config_only import holds_only_a_config, imagine_model
from launcher.preflight.model.identify import IdentifiedModel, identify_model
from launcher.preflight.model.locate import commit_of, locate
from launcher.preflight.model.request_defaults import settle_defaults
from launcher.preflight.model.tokenizer.check import inspect_tokenizer
from launcher.preflight.model.vision import settle_vision
from launcher.preflight.plan import reload_room
from launcher.preflight.plan.cluster import plan_cluster
from launcher.preflight.plan.devices import choose_devices
from launcher.preflight.plan.make import make_plan
from launcher.preflight.workers import check_commands, pin_gpus
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.identity import identify_files
from shard.checkpoint.listing import names_in
from shard_proto.child import EXIT_CONFIG, SupervisorLink
from shard_proto.progress import Phase, Progress
from shard_proto.v1.control_pb2 import ModelPlan, Plan, PreflightResult, Report, Setup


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
        # The result holds a plan only if it holds no problem.
        self._result = PreflightResult()
        # These are about the model's files, and join those of the plan once there is one.
        self._warnings: list[str] = []
        self._notes: list[str] = []

    def run(self) -> PreflightResult:
        with self._recording_problems():
            self._run_steps()
        return self._result

    @contextmanager
    def _recording_problems(self) -> Iterator[None]:
        """Records a step's problems, so that the steps that do not depend on it still run."""
        try:
            yield
        except (StartError, CheckpointError) as error:
            new_problems = [problem for problem in error.problems if problem not in self._result.problems]
            self._result.problems.extend(new_problems)
            exit_code = error.exit_code if isinstance(error, StartError) else EXIT_CONFIG
            self._result.exit_code = max(self._result.exit_code, exit_code)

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
        if not self._config.model.id:
            return
        if address := self._config.cluster.ray_address:
            plan = self._plan_for_cluster(address)
        else:
            plan = self._plan_for_this_machine(_with_retired(hardware, self._setup.retired_gpus), worker_gpus)
        if plan is None:
            return

        plan.generation = self._setup.generation
        plan.warnings.extend(self._warnings)
        plan.notes.extend(self._notes)
        if self._is_reload:
            self._result.crowded.extend(reload_room.crowded(detected, self._setup.running.plan, plan))
        if not self._result.problems:
            self._result.plan.CopyFrom(plan)

    def _check_tracing(self) -> None:
        if self._config.log.otlp_endpoint:
            with self._recording_problems():
                require_extra("tracing", "opentelemetry.exporter.otlp.proto.http", "log.otlp_endpoint")

    def _check_workers(self, hardware: Hardware) -> set[str]:
        """Returns the UUIDs of the GPUs that belong to workers."""
        with self._recording_problems():
            check_commands(self._config.worker)
        with self._recording_problems():
            return pin_gpus(self._config.worker, hardware, self._setup.running, self._result)
        return set()

    def _plan_for_this_machine(self, hardware: Hardware, worker_gpus: set[str]) -> Plan | None:
        with self._recording_problems():
            choose_devices(self._config.shards, hardware, worker_gpus)
        # The problems so far should not wait for a download. Only `launcher check` goes on, to list them all.
        if self._result.problems and not self._setup.check_only:
            return None
        is_for_another_machine = self._setup.check_only and self._setup.hardware_json
        if is_for_another_machine and holds_only_a_config(Path(str(self._config.model.id))):
            return self._plan_from_config_alone(hardware, worker_gpus)
        model = self._find_model(weights=True)
        model_plan = self._inspect_model(model)
        catalog = model.find_catalog()
        model_plan.weights.extend(identify_files(catalog.files, self._progress.advance))
        plan = make_plan(self._config, hardware, catalog, worker_gpus, model_plan.vision, self._progress.advance)
        plan.model.CopyFrom(model_plan)
        return plan

    def _plan_from_config_alone(self, hardware: Hardware, worker_gpus: set[str]) -> Plan:
        imagined = imagine_model(Path(str(self._config.model.id)), self._interpreter)
        self._progress.advance()
        self._notes += imagined.notes
        catalog = imagined.model.find_catalog()
        plan = make_plan(self._config, hardware, catalog, worker_gpus, imagined.vision, self._progress.advance)
        plan.model.CopyFrom(self._outline_model(imagined.model))
        return plan

    def _plan_for_cluster(self, ray_address: str) -> Plan | None:
        """The head needs no weights: each node downloads them, and makes a plan of its own.

        It does fetch GGUF files, which hold the tokenizer and the model's sizes.
        """
        require_extra("ray", "ray", "[cluster]")
        nodes = node_resources(ray_address)
        if self._result.problems:
            return None
        model = self._find_model(weights=False)
        model_plan = self._inspect_model(model)
        plan = plan_cluster(self._config, model.spec, nodes)
        plan.model.CopyFrom(model_plan)
        return plan

    def _find_model(self, *, weights: bool) -> IdentifiedModel:
        def vet(folder: Path, names: list[str]) -> None:
            identify_model(folder, names, self._interpreter)

        path = locate(self._config.model, self._progress, vet, weights=weights)
        self._progress.enter(Phase.CHECKING)
        if path.is_dir():
            return identify_model(path, names_in(path), self._interpreter, weights=weights)
        # Other models do not pay for the import of gguf.
        from launcher.preflight.model.gguf_model import identify_gguf

        return identify_gguf(path, self._progress.advance)

    def _outline_model(self, model: IdentifiedModel) -> ModelPlan:
        """What the model's config alone tells."""
        model_config = self._config.model
        is_local = Path(str(model_config.id)).is_absolute()
        return ModelPlan(
            name=model_config.served_name or str(model_config.id),
            folder=str(model.folder),
            commit="" if is_local else commit_of(model.folder),
            family=model.spec.family,
            config_json=json.dumps(model.config),
            vocab_size=model.spec.vocab_size,
        )

    def _inspect_model(self, model: IdentifiedModel) -> ModelPlan:
        """All of the model's plan but for its weight files."""
        model_config = self._config.model
        model_plan = self._outline_model(model)
        with self._recording_problems():
            tokenizer_file = Path(self._setup.tokenizer_file)
            text_plan, warnings = inspect_tokenizer(
                model, model_config.chat_template, tokenizer_file, self._interpreter
            )
            model_plan.MergeFrom(text_plan)
            self._warnings += warnings
            source = model.gguf.path.name if model.gguf else "generation_config.json"
            defaults, self._notes = settle_defaults(model_config, model.generation_config, source)
            model_plan.requests.CopyFrom(defaults)
            vision_plan, vision_notes = settle_vision(model, str(tokenizer_file), self._interpreter)
            self._notes += vision_notes
            if vision_plan is not None:
                model_plan.vision.CopyFrom(vision_plan)
        return model_plan


def _with_retired(hardware: Hardware, reasons: Mapping[str, str]) -> Hardware:
    """A card that the supervisor has retired stays so, even if the driver answers for it."""
    gpus = [gpu.model_copy(update={"retired_after": reasons.get(gpu.uuid)}) for gpu in hardware.gpus]
    return hardware.model_copy(update={"gpus": gpus})
