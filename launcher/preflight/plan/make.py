"""Turns config, hardware and checkpoint headers into a Plan. Pure, so that any decision can be tested anywhere."""

from collections.abc import Collection

from launcher.config import Config
from launcher.errors import StartError
from launcher.host.hardware import Hardware
from launcher.preflight.plan.cpu import plan_cpu
from launcher.preflight.plan.devices import choose_devices
from launcher.preflight.plan.gpu import plan_gpus
from launcher.preflight.plan.inputs import Planning
from shard.architecture.catalog import Catalog
from shard.architecture.spec import ModelSpec
from shard_kernels.selection import supported_instruction_sets
from shard_proto.v1.control_pb2 import Plan

# A CPU's step is short because running streams wait for the prompt tokens that share it.
_DEFAULTS = {
    "cpu": {"max_batch_size": 64, "max_step_tokens": 240},
    "cuda": {"max_batch_size": 128, "max_step_tokens": 2048},
}
_GPU_THREADS = 4
_DRAFT_TOKENS = 11


def make_plan(config: Config, hardware: Hardware, catalog: Catalog, taken: Collection[str] = ()) -> Plan:
    """Raises StartError with every problem that it can tell apart."""
    shards, spec = config.shards, catalog.spec
    isas = supported_instruction_sets(hardware.machine, hardware.cpu_flags)
    problems = impossible_settings(config, spec)
    if shards.cpu_isa not in ("auto", *isas):
        problems.append(f"shards.cpu_isa is {shards.cpu_isa}, but this CPU supports only {', '.join(isas)}")
    try:
        gpus, warnings = choose_devices(shards, hardware, taken)
    except StartError as error:
        problems += error.problems
    if problems:
        raise StartError(*problems)

    device = "cuda" if gpus else "cpu"
    sizes = {
        key: default if getattr(shards, key) == "auto" else getattr(shards, key)
        for key, default in _DEFAULTS[device].items()
    }
    plan = Plan(
        device=device,
        cpu_isas=([isa for isa in isas if isa in hardware.cpu_builds] or isas)
        if shards.cpu_isa == "auto"
        else [shards.cpu_isa],
        max_context=spec.max_positions if config.model.max_context == "auto" else config.model.max_context,
        max_batch_size=sizes["max_batch_size"],
        max_step_tokens=max(
            sizes["max_step_tokens"], sizes["max_batch_size"] if shards.max_step_tokens == "auto" else 0
        ),
        quantize=config.model.quantize,
        gpu_memory_fraction=shards.gpu_memory_fraction,
        cuda_graphs=shards.cuda_graphs and not spec.via_transformers,
        # On a GPU, a step with drafts cannot be replayed as a graph.
        draft_tokens=shards.speculate if shards.speculate != "auto" else 0 if gpus else _DRAFT_TOKENS,
        preload="shard.via_transformers.model"
        if spec.via_transformers
        else "shard.vision.tower"
        if spec.vision
        else "",
        notes=catalog.notes,
        warnings=warnings,
    )
    planning = Planning(config, hardware, catalog, plan)
    if gpus:
        plan_gpus(planning, gpus)
    else:
        plan_cpu(planning)

    if (smallest := min(group.cache_tokens for group in plan.replicas)) < plan.max_context:
        # A GPU's cache is an estimate so far, and the promise to clients must survive the measurement.
        context = (
            smallest if shards.cache_tokens != "auto" or not gpus else max(planning.least_tokens, int(smallest * 0.8))
        )
        plan.warnings.append(
            f"the context is {context} tokens, not the model's {plan.max_context}: the cache holds no more"
        )
        plan.max_context = context
    share = max(1, hardware.cpu_cores // sum(len(group.devices) for group in plan.replicas))
    plan.threads = shards.threads if shards.threads != "auto" else min(share, _GPU_THREADS) if gpus else share
    return plan


def impossible_settings(config: Config, spec: ModelSpec) -> list[str]:
    shards, context, problems = config.shards, config.model.max_context, []
    if context != "auto" and not 2 <= context <= spec.max_positions:
        problems.append(f"model.max_context is {context}, but this model takes from 2 to {spec.max_positions}")
    if shards.tensor_parallel != "auto" and shards.tensor_parallel > spec.heads:
        problems.append(
            f"shards.tensor_parallel is {shards.tensor_parallel}, but this model has only {spec.heads} heads"
        )
    if shards.tensor_parallel not in ("auto", 1) and spec.via_transformers:
        problems.append(f"shards.tensor_parallel must be 1: {spec.family} runs through transformers, on one rank")
    if config.model.quantize != "none" and spec.via_transformers:
        problems.append(f"model.quantize needs a native family, and {spec.family} runs through transformers")
    return problems
