"""How many spares the models need between them, and how those should be prepared."""

from collections.abc import Mapping, Sequence
from statistics import mode
from typing import NamedTuple

from launcher.supervisor.generations.config_version import ConfigVersion
from launcher.supervisor.generations.generation import Generation
from launcher.supervisor.recovery.remedies import Remedies

_REFILL_AFTER = 0.5  # importing torch takes a core, which the first or resumed requests need more
_OTHER_MODELS_WAIT_FOR = 5.0  # for their spare, while one model starts
_MOST_SHARDS_STARTED_EARLY = 8


class SpareNeeds(NamedTuple):
    shards: int
    environment: Mapping[str, str]
    modules: Sequence[str] = ()  # to import while they wait
    may_refill: bool = True


def before_preflight(version: ConfigVersion) -> SpareNeeds:
    """As many as there will surely be shards."""
    count = 0
    for config in version.models.values():
        if config.has_local_shards and config.model.load == "start":
            replicas = 1 if config.shards.replicas == "auto" else config.shards.replicas
            ranks = 1 if config.shards.tensor_parallel == "auto" else config.shards.tensor_parallel
            count += replicas * ranks
    return SpareNeeds(min(count, _MOST_SHARDS_STARTED_EARLY), _commonest_environment(_remedies(version, ())))


def after_preflight(version: ConfigVersion, generations: Sequence[Generation], now: float) -> SpareNeeds:
    """Each of supervisor.spares is enough shards for the largest replica. A cluster's nodes keep their own."""
    remedies = _remedies(version, generations)
    local_plans = {name: plan for name, plan in version.plans.items() if not plan.bundle}
    ranks = max((len(plan.replicas[0].devices) for plan in local_plans.values()), default=0)
    modules = [module for name, plan in local_plans.items() for module in remedies[name].modules_to_preload(plan)]
    has_company = version.config.serves_several
    is_quiet = not any(_needs_the_cores(generation, now, has_company=has_company) for generation in generations)
    return SpareNeeds(
        version.config.supervisor.spares * ranks,
        _commonest_environment(remedies),
        list(dict.fromkeys(modules)),
        may_refill=bool(version.preflight_result) and is_quiet,
    )


def _remedies(version: ConfigVersion, generations: Sequence[Generation]) -> dict[str, Remedies]:
    in_force = {generation.name: generation.state.remedies for generation in generations}
    return {name: in_force.get(name) or Remedies(config) for name, config in version.models.items()}


def _commonest_environment(remedies: Mapping[str, Remedies]) -> dict[str, str]:
    environments = [tuple(each.torch_environment().items()) for each in remedies.values()]
    return dict(mode(environments)) if environments else {}


def _needs_the_cores(generation: Generation, now: float, *, has_company: bool) -> bool:
    if generation.settled_for(_REFILL_AFTER):
        return False
    if not has_company:
        return True
    # One that is slow to load, or that keeps crashing, must not leave the others without a spare.
    states = [replica.state for replica in generation.replicas]
    return any(state.failures <= 1 and now - state.since < _OTHER_MODELS_WAIT_FOR for state in states)
