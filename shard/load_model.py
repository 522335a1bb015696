"""Proves the back end, and builds this rank's part of the model on it."""

import json
from typing import TYPE_CHECKING, NamedTuple

from shard.architecture.catalog import read_catalog
from shard.architecture.families import is_native, read_spec
from shard.architecture.sharding import rank_shares
from shard.models.decoder import Decoder, describe_attention
from shard.models.loader import Loader
from shard.models.mapped_files import WeightFiles
from shard.models.model import Model
from shard.parallel.group import RankGroup
from shard_kernels import self_test
from shard_kernels.interface import Attention, Backend, BackendSettings
from shard_proto.causes import Cause
from shard_proto.child import Fault
from shard_proto.progress import Phase, Progress
from shard_proto.v1.control_pb2 import Assignment

if TYPE_CHECKING:
    from shard.vision.tower import Tower


class LoadedModel(NamedTuple):
    backend: Backend
    model: Model
    tower: "Tower | None"


def load_model(
    assignment: Assignment, settings: BackendSettings, group: RankGroup, files: WeightFiles, progress: Progress
) -> LoadedModel:
    plan, ranks = assignment.plan, group.size
    progress.enter(Phase.SELF_TEST)
    backend, config = self_test.create(assignment.backend, settings), json.loads(plan.model.config_json)

    def prove(attention: Attention, activation: str) -> None:
        try:
            self_test.self_test(assignment.backend, settings, attention, activation, int8=plan.quantize == "int8")
        except self_test.SelfTestError as error:
            raise Fault(Cause.SELF_TEST_FAILED, str(error)) from None

    model: Model
    tower = None
    if is_native(config):
        catalog = read_catalog(read_spec(config), files.paths)
        share = rank_shares(catalog.spec, ranks)[assignment.rank]
        prove(describe_attention(catalog.spec, share, 1, settings.device), catalog.spec.activation)
        loader = Loader(catalog, share, files, backend, int8=plan.quantize == "int8")
        if catalog.spec.vision:
            progress.enter(Phase.IMPORTING)
            from shard.vision.tower import Tower  # importing transformers takes seconds

        progress.enter(Phase.LOADING, loader.total_bytes)
        if catalog.spec.vision:
            tower = Tower(catalog.spec, catalog.spec.vision, plan.model.vision, share, loader, backend, group)
        model = Decoder(catalog.spec, share, loader, backend, group, plan.max_context)
    else:
        progress.enter(Phase.IMPORTING)
        from shard.via_transformers.model import load

        model = load(config, files, backend, progress, prove)
    return LoadedModel(backend, model, tower)
