"""Self-tests the back end, and builds this rank's part of the model on it."""

import json
from typing import TYPE_CHECKING, Any, NamedTuple

from shard.architecture.catalog import Catalog, read_catalog
from shard.architecture.families import is_native, read_spec
from shard.architecture.gguf.catalog import is_gguf_description, read_gguf_catalog
from shard.architecture.pooling import PoolingSpec
from shard.architecture.sharding import RankShare
from shard.kernels_used import kernels_used
from shard.models.decoder import Decoder
from shard.models.layers.binder import Binder
from shard.models.loader import Loader
from shard.models.mapped_files import WeightFiles
from shard.models.model import Model
from shard.models.repack_store import open_store
from shard.parallel.group import RankGroup
from shard_kernels import self_test
from shard_kernels.interface import Backend, BackendSettings
from shard_kernels.self_test import KernelsUsed
from shard_proto.causes import Cause
from shard_proto.child import Fault
from shard_proto.progress import Phase, Progress
from shard_proto.v1.control_pb2 import Assignment, ModelPlan

if TYPE_CHECKING:
    from shard.vision.tower import Tower


class LoadedModel(NamedTuple):
    backend: Backend
    model: Model
    tower: "Tower | None" = None


def load_model(
    assignment: Assignment, settings: BackendSettings, group: RankGroup, files: WeightFiles, progress: Progress
) -> LoadedModel:
    progress.enter(Phase.SELF_TEST)
    backend = self_test.create_backend(assignment.backend, settings)
    config = json.loads(assignment.plan.model.config_json)
    if is_gguf_description(config) or is_native(config):
        catalog = _read_catalog(assignment.plan.model, config, files).rounded(assignment.plan.quantize)
        return _load_native(assignment, catalog, backend, group, files, progress)

    progress.enter(Phase.IMPORTING)
    from shard.via_transformers.loading import load_via_transformers  # importing transformers takes seconds

    model = load_via_transformers(
        config, files, backend, progress, lambda used: run_self_test(assignment, settings, used)
    )
    return LoadedModel(backend, model)


def _read_catalog(model: ModelPlan, config: dict[str, Any], files: WeightFiles) -> Catalog:
    if is_gguf_description(config):
        return read_gguf_catalog(config, files.paths)
    if model.HasField("pooling"):
        pooling = PoolingSpec.from_json(model.pooling.head_json)
        return read_catalog(pooling.read_native_spec(config), pooling.model_files(files.paths))
    return read_catalog(read_spec(config), files.paths)


def _load_native(
    assignment: Assignment, catalog: Catalog, backend: Backend, group: RankGroup, files: WeightFiles, progress: Progress
) -> LoadedModel:
    plan = assignment.plan
    spec = catalog.spec
    share = RankShare(assignment.rank, group.size, catalog.cut_unit)
    run_self_test(assignment, backend.settings, kernels_used(catalog, share))

    takes_images = spec.vision is not None or plan.model.vision.HasField("whole")
    if takes_images:
        progress.enter(Phase.IMPORTING)
        from shard.vision.tower import load_tower  # importing transformers takes seconds

    loader = Loader(catalog, share, files, backend, open_store(assignment, progress), progress)
    progress.enter(Phase.LOADING, loader.total_bytes)
    binder = Binder(spec, share, loader, backend, plan.max_context)
    tower = load_tower(plan.model, binder, files, group) if takes_images else None
    return LoadedModel(backend, Decoder(binder, group), tower)


def run_self_test(assignment: Assignment, settings: BackendSettings, used: KernelsUsed) -> None:
    try:
        self_test.self_test(assignment.backend, settings, used)
    except self_test.SelfTestError as error:
        raise Fault(Cause.SELF_TEST_FAILED, str(error)) from None
