"""In a reload: the models that are being served, and which of their plans stay as they are."""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass, field
from typing import NamedTuple

from launcher.config import Config
from launcher.config.schema import ModelConfig
from launcher.host.hardware import Hardware
from launcher.preflight.plan.builder import PlanBuilder
from launcher.preflight.plan.cpu import PROCESS_BYTES, cpu_shard_count, weight_bytes_of_all_shards
from launcher.preflight.plan.make import finish_plan
from launcher.preflight.plan.placement.ledger import Claim
from launcher.preflight.plan.reload_room import claim_of
from launcher.supervisor.generations.unconcerned import shards_read_the_same
from shard_proto.v1.control_pb2 import Plan, PreflightResult, ReplicaPlan

_PLACED_BY = {"dtype", "max_context", "quantize"}  # the keys of [model] that the planner reads


class RunningModel(NamedTuple):
    config: Config  # as this model sees it
    plan: Plan
    is_loaded: bool

    @property
    def on_demand(self) -> bool:
        return self.config.model.load == "demand"


@dataclass(frozen=True)
class Running:
    """At a start, it is empty."""

    config: Config = field(default_factory=Config)
    result: PreflightResult = field(default_factory=PreflightResult)
    loaded: Collection[str] = ()
    hardware: Hardware = field(default_factory=Hardware)  # as it is now, with the running shards on it

    @property
    def plans(self) -> dict[str, Plan]:
        return {model.name: model.plan for model in self.result.models if model.HasField("plan")}

    def predecessor(self, model: ModelConfig, config: Config) -> RunningModel | None:
        """The running model whose place this one of the new `config` takes."""
        is_only_renamed = len(self.config.models) == len(config.models) == 1
        plans = self.plans
        for old in self.config.models:
            if old.name in plans and (is_only_renamed or old.name == model.name):
                return RunningModel(self.config.only(old), plans[old.name], old.name in self.loaded)
        return None


def claims_of(model: str, plan: Plan, *, on_demand: bool) -> list[Claim]:
    return [Claim(model, on_demand, list(replica.devices), claim_of(replica)) for replica in plan.replicas]


def kept_plan(old: RunningModel, config: Config, builder: PlanBuilder) -> Plan | None:
    """The new plan under which the running shards can stay, if they can. `config` is as the model sees it."""
    if old.config.shards != config.shards:
        return None
    if old.config.model.model_dump(include=_PLACED_BY) != config.model.model_dump(include=_PLACED_BY):
        return None
    usable = {gpu.uuid for gpu in builder.gpus} or {"cpu"}
    if not all(usable.issuperset(replica.devices) for replica in old.plan.replicas):
        return None

    plan = deepcopy(old.plan)
    plan.ClearField("generation")
    plan.model.CopyFrom(builder.plan.model)
    if not shards_read_the_same(old.config, old.plan, config, plan):
        return None

    for replica in plan.replicas:
        replica.claim_bytes = replica.claim_bytes or _claim_of_lone_model(builder, replica)
    remarks = builder.for_a_trial()
    remarks.plan.replicas.extend(plan.replicas)
    finish_plan(remarks)
    plan.notes[:] = remarks.plan.notes
    plan.warnings[:] = remarks.plan.warnings
    return plan


def _claim_of_lone_model(builder: PlanBuilder, replica: ReplicaPlan) -> int:
    """It was planned without one."""
    if not builder.gpus:
        # Such a cache is at most half of what was left, and is seldom all touched. That covers the workspace too.
        weights = weight_bytes_of_all_shards(builder, replica) // cpu_shard_count(builder)
        return PROCESS_BYTES + weights + replica.cache_bytes
    if not replica.cache_is_fixed:
        return replica.memory_budget
    tokens = replica.cache_tokens
    return min(replica.memory_budget, builder.footprint(replica).costliest(tokens).total(tokens))
