"""The preflight child: probes the machine, fetches and checks the model, and reports a plan or every problem."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from launcher.cluster.connect import node_resources
from launcher.config import Config
from launcher.errors import StartError
from launcher.preflight.ask_python import Helper
from launcher.preflight.extras import require_extra
from launcher.preflight.hardware import probe
from launcher.preflight.model import via_transformers
from launcher.preflight.model.locate import locate
from launcher.preflight.model.tokenizer import inspect_tokenizer
from launcher.preflight.model.vision import inspect_vision
from launcher.preflight.plan import reload_room
from launcher.preflight.plan.cluster import plan_cluster
from launcher.preflight.plan.devices import choose_devices
from launcher.preflight.plan.make import make_plan
from launcher.preflight.workers import check_commands, pin_gpus
from shard.architecture.catalog import Catalog, find_catalog, read_catalog
from shard.architecture.families import is_native, read_spec
from shard.architecture.spec import ModelSpec
from shard.checkpoint.config_json import read_json
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.listing import names_in, refuse_other_kinds
from shard_proto.child import EXIT_CONFIG, SupervisorLink
from shard_proto.progress import Phase, Progress
from shard_proto.v1.control_pb2 import FileIdentity, ModelPlan, PreflightResult, Report, Setup


def main(supervisor: SupervisorLink) -> None:
    supervisor.report(Report(checked=check(supervisor.wait_for_order().setup, supervisor.progress)))


def check(setup: Setup, progress: Progress) -> PreflightResult:
    checked = PreflightResult()
    with _noting(checked):
        _check(setup, progress, checked)
    return checked


@contextmanager
def _noting(checked: PreflightResult) -> Iterator[None]:
    """Records a step's problems, so that the steps that do not depend on it still run."""
    try:
        yield
    except (StartError, CheckpointError) as error:
        checked.problems.extend([problem for problem in error.problems if problem not in checked.problems])
        checked.exit_code = max(checked.exit_code, getattr(error, "exit_code", EXIT_CONFIG))


class _Model(NamedTuple):
    settings: dict[str, Any]
    spec: ModelSpec
    read: Callable[[Sequence[Path]], Catalog]


def _identify(helper: Helper, folder: Path, names: list[str], *, weights: bool = True) -> _Model:
    if weights:
        refuse_other_kinds(folder, names)
    settings = read_json(folder / "config.json")
    if is_native(settings):
        spec = read_spec(settings)
        return _Model(settings, spec, partial(read_catalog, spec))
    described = via_transformers.describe(settings, helper)
    return _Model(settings, described.spec, described.read_catalog)


def _check(setup: Setup, progress: Progress, checked: PreflightResult) -> None:
    config = Config.model_validate_json(setup.config_json)
    helper = Helper(progress, config.supervisor.startup_stall_timeout)
    progress.enter(Phase.PROBING)
    now = probe(json.loads(setup.hardware_json or "{}"), helper, for_shards=config.has_local_shards)
    hardware = reload_room.without_running(now, setup.running) if setup.HasField("running") else now
    checked.hardware_json = hardware.model_dump_json()

    progress.enter(Phase.CHECKING)
    if config.log.otlp_endpoint:
        with _noting(checked):
            require_extra("tracing", "opentelemetry.exporter.otlp.proto.http", "log.otlp_endpoint")
    taken: set[str] = set()
    with _noting(checked):
        check_commands(config.worker)
    with _noting(checked):
        taken = pin_gpus(config.worker, hardware, setup.running, checked)
    if not config.model.id:
        return
    nodes = None
    with _noting(checked):  # these problems should not wait for a download
        if address := config.cluster.ray_address:
            require_extra("ray", "ray", "[cluster]")
            nodes = node_resources(address)
        else:
            choose_devices(config.shards, hardware, taken)
    if checked.problems and (config.cluster.ray_address or not setup.check_only):
        return
    folder = locate(config.model, progress, partial(_identify, helper), weights=nodes is None)
    progress.enter(Phase.CHECKING)
    names = names_in(folder)
    settings, spec, read = _identify(helper, folder, names, weights=nodes is None)
    model = ModelPlan(
        name=config.model.served_name or config.model.id,
        folder=str(folder),
        commit="" if Path(config.model.id).is_absolute() else folder.name,
        family=spec.family,
        config_json=json.dumps(settings),
        vocab_size=spec.vocab_size,
    )
    with _noting(checked):
        Path(setup.run_directory).mkdir(exist_ok=True)
        copy = Path(setup.run_directory, "tokenizer.json")
        model.MergeFrom(inspect_tokenizer(folder, settings, spec, config.model.chat_template, copy))
        if spec.vision:
            model.vision.CopyFrom(inspect_vision(folder, settings, spec.vision, model.tokenizer_file))
    if nodes is None:
        catalog = find_catalog(read, folder, names)
        model.weights.extend(map(_identity, catalog.files))
        plan = make_plan(config, hardware, catalog, taken)
    else:
        plan = plan_cluster(config, spec, nodes)
    plan.model.CopyFrom(model)
    plan.generation = setup.generation
    if setup.HasField("running"):
        checked.crowded.extend(reload_room.crowded(now, setup.running.plan, plan))
    if not checked.problems:
        checked.plan.CopyFrom(plan)


def _identity(path: Path) -> FileIdentity:
    stat = path.stat()
    return FileIdentity(path=str(path), inode=stat.st_ino, size=stat.st_size, mtime_ns=stat.st_mtime_ns)
