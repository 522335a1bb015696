"""What the planners for one machine and for a cluster both need to know about the settings."""

from typing import Literal

from launcher.config import Config
from shard.architecture.spec import ModelSpec

_SHORTEST_CONTEXT = 2  # One token of prompt and one of answer.


def given_or(setting: Literal["auto"] | int, automatic: int) -> int:
    """The number that the user gave, or `automatic` if the setting is "auto"."""
    return automatic if setting == "auto" else setting


def impossible_settings(config: Config, spec: ModelSpec) -> list[str]:
    """The settings that this model cannot obey on any hardware."""
    context = config.model.max_context
    ranks = config.shards.tensor_parallel
    problems = []
    if context != "auto" and not _SHORTEST_CONTEXT <= context <= spec.max_positions:
        problems.append(
            f"model.max_context is {context}, but this model takes from {_SHORTEST_CONTEXT} to {spec.max_positions}"
        )
    if ranks != "auto" and ranks > spec.max_ranks:
        problems.append(f"shards.tensor_parallel is {ranks}, but this model has only {spec.max_ranks} heads")
    if ranks not in ("auto", 1) and spec.via_transformers:
        problems.append(f"shards.tensor_parallel must be 1: {spec.family} runs through transformers, on one rank")
    if config.model.quantize != "none" and spec.via_transformers:
        problems.append(f"model.quantize needs a native family, and {spec.family} runs through transformers")
    return problems
