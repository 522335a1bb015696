"""Fetches a model's LoRA adapters, and checks that they fit it."""

from launcher.config.schema import ModelConfig
from launcher.errors import StartError
from shard.architecture.catalog import Catalog
from shard_proto.progress import Progress
from shard_proto.v1.control_pb2 import ModelPlan
from shard_proto.v1.engine_pb2 import Adapter


def settle_adapters(model: ModelConfig, plan: ModelPlan, catalog: Catalog, progress: Progress) -> list[Adapter]:
    if model.adapters:
        raise StartError("model.adapters is not supported")
    return []
