"""Makes the plan for one machine: first what needs no layout, then the replicas, then what follows from them."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from launcher.config import Config
from launcher.errors import StartError
from launcher.host.hardware import Hardware
from launcher.preflight.plan.builder import PlanBuilder
from launcher.preflight.plan.cpu import plan_cpu
from launcher.preflight.plan.devices import Devices, choose_devices
from launcher.preflight.plan.format_notes import format_notes
from launcher.preflight.plan.gpu import plan_gpus
from launcher.preflight.plan.memory import ModelMemory, Tower
from launcher.preflight.plan.settings import given_or, impossible_settings
from shard.architecture.cache import StateSpec
from shard.architecture.catalog import Catalog
from shard.architecture.sharding import ONLY_RANK
from shard.architecture.spec import ModelSpec
from shard_kernels.selection import supported_instruction_sets
from shard_proto.v1.control_pb2 import Plan, VisionPlan


class _StepDefaults(NamedTuple):
    batch_size: int
    step_tokens: int
    draft_tokens: int


_STEP_DEFAULTS = {
    # A CPU's step is short because running streams wait for the prompt tokens that share it.
    "cpu": _StepDefaults(batch_size=64, step_tokens=240, draft_tokens=11),
    # On a GPU, a step with drafts cannot be replayed as a graph.
    "cuda": _StepDefaults(batch_size=128, step_tokens=2048, draft_tokens=0),
}
_MOST_THREADS_BESIDE_A_GPU = 4
# A GPU's cache is only estimated here, and the context promised to clients must survive the shard's measurement.
_TRUSTED_SHARE_OF_AN_ESTIMATE = 0.8


def begin_plan(
    config: Config,
    hardware: Hardware,
    catalog: Catalog,
    taken: Collection[str] = (),
    vision: VisionPlan | None = None,
    advance: Callable[[], object] = lambda: None,
) -> PlanBuilder:
    """Settles what other models have no say in. `taken` are the workers' GPUs.

    Raises StartError with every problem that it can tell apart.
    """
    devices = _check_settings_and_choose_devices(config, hardware, catalog.spec, taken)
    tower = Tower(vision.weight_elements, vision.workspace_elements) if vision else Tower()
    stored_memory = ModelMemory(catalog, tower, advance)
    memory = stored_memory.rounded(config.model.quantize)
    plan = _plan_without_replicas(config, hardware, memory, devices)
    return PlanBuilder(config, hardware, devices.gpus, stored_memory, memory, plan)


def plan_alone(builder: PlanBuilder) -> Plan:
    """For a model that has the machine to itself."""
    if builder.gpus:
        plan_gpus(builder, builder.gpus)
    else:
        plan_cpu(builder)
    return finish_plan(builder)


def finish_plan(builder: PlanBuilder) -> Plan:
    """Settles what follows from the replicas."""
    plan = builder.plan
    config = builder.config
    _fit_context_to_cache(builder)
    plan.notes.extend(format_notes(builder.catalog, config.model.quantize))
    plan.notes.extend(_notes_on_states(builder))
    plan.threads = given_or(config.shards.threads, _threads_per_shard(plan, builder.hardware))
    return plan


def _check_settings_and_choose_devices(
    config: Config, hardware: Hardware, spec: ModelSpec, taken: Collection[str]
) -> Devices:
    problems = impossible_settings(config, spec)
    supported = supported_instruction_sets(hardware.machine, hardware.cpu_flags)
    if config.shards.cpu_isa not in ("auto", *supported):
        problems.append(f"shards.cpu_isa is {config.shards.cpu_isa}, but this CPU supports only {', '.join(supported)}")
    try:
        devices = choose_devices(config.shards, hardware, taken)
    except StartError as error:
        problems += error.problems
    if problems:
        raise StartError(*problems)
    return devices


def _plan_without_replicas(config: Config, hardware: Hardware, memory: ModelMemory, devices: Devices) -> Plan:
    shards = config.shards
    catalog = memory.catalog
    spec = catalog.spec
    device = "cuda" if devices.gpus else "cpu"
    defaults = _STEP_DEFAULTS[device]
    batch_size = given_or(shards.max_batch_size, defaults.batch_size)
    return Plan(
        device=device,
        cpu_isas=_instruction_sets(config, hardware),
        max_context=given_or(config.model.max_context, spec.max_positions),
        max_batch_size=batch_size,
        max_step_tokens=given_or(shards.max_step_tokens, max(defaults.step_tokens, batch_size)),
        quantize=config.model.quantize,
        gpu_memory_fraction=shards.gpu_memory_fraction,
        cuda_graphs=shards.cuda_graphs and not spec.via_transformers,
        draft_tokens=0 if _why_no_drafts(spec) else given_or(shards.speculate, defaults.draft_tokens),
        via_transformers=spec.via_transformers,
        preload=_module_to_preload(spec, memory.tower),
        notes=catalog.notes,
        warnings=[*devices.warnings, *_settings_without_effect(config, spec)],
    )


def _is_recurrent(spec: ModelSpec) -> bool:
    return any(isinstance(cache, StateSpec) for cache in spec.caches(ONLY_RANK))


def _why_no_drafts(spec: ModelSpec) -> str | None:
    """A wrong guess must be taken back, which only pages allow."""
    if spec.keeps_own_cache:
        return "transformers keeps this model's cache, from which a wrong guess cannot be taken back"
    if _is_recurrent(spec):
        return "a wrong guess cannot be taken back from this model's recurrent state"
    return None


def _settings_without_effect(config: Config, spec: ModelSpec) -> Iterator[str]:
    shards = config.shards
    reason = _why_no_drafts(spec)
    if reason and shards.speculate not in ("auto", 0):
        yield f"shards.speculate = {shards.speculate} changes nothing: {reason}"
    if spec.keeps_own_cache and shards.prefix_cache_tokens not in ("auto", 0):
        yield (
            f"shards.prefix_cache_tokens = {shards.prefix_cache_tokens} changes nothing: "
            "transformers keeps this model's cache, which requests cannot share"
        )


def _instruction_sets(config: Config, hardware: Hardware) -> list[str]:
    """The one to use comes first, and those to fall back on follow it."""
    if config.shards.cpu_isa != "auto":
        return [config.shards.cpu_isa]
    supported = supported_instruction_sets(hardware.machine, hardware.cpu_flags)
    built = [isa for isa in supported if isa in hardware.cpu_builds]
    return built or supported


def _module_to_preload(spec: ModelSpec, tower: Tower) -> str:
    """A spare imports this slow module while it waits."""
    if spec.via_transformers:
        return "shard.via_transformers.loading"
    if spec.vision or tower.weight_elements:
        return "shard.vision.tower"
    return ""


def _fit_context_to_cache(builder: PlanBuilder) -> None:
    plan = builder.plan
    context = min(replica.cache_tokens for replica in plan.replicas)
    if context >= plan.max_context:
        return
    if plan.device == "cuda" and builder.config.shards.cache_tokens == "auto":
        context = max(builder.least_cache_tokens, int(context * _TRUSTED_SHARE_OF_AN_ESTIMATE))
    plan.warnings.append(
        f"the context is {context} tokens, not the model's {plan.max_context}: the cache holds no more"
    )
    plan.max_context = context


def _notes_on_states(builder: PlanBuilder) -> Iterator[str]:
    plan = builder.plan
    if not _is_recurrent(builder.catalog.spec):
        return
    states = min(builder.footprint(replica).states(replica.cache_tokens) for replica in plan.replicas)
    if states < plan.max_batch_size:
        yield f"the cache has {states} recurrent states, so no more requests than that run at once on a replica"


def _threads_per_shard(plan: Plan, hardware: Hardware) -> int:
    shard_count = sum(len(replica.devices) for replica in plan.replicas)
    cores = max(1, hardware.cpu_cores // shard_count)
    if plan.device == "cuda":
        return min(cores, _MOST_THREADS_BESIDE_A_GPU)
    return cores
