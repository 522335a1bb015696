"""Reads how a model that embeds or reranks wants its texts turned into tokens."""

from launcher.preflight.model.identify import IdentifiedModel
from shard_proto.v1.control_pb2 import ModelPlan


def read_input_rules(model: IdentifiedModel, task: str, text_plan: ModelPlan) -> str:
    """Returns `PoolingPlan.inputs_json`. `text_plan` has the tokenizer and any chat template."""
    return "{}"
