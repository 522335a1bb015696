"""Explains why a model does not fit on the GPUs, how many it would take, and what else would help."""

from collections.abc import Iterator
from dataclasses import dataclass

from launcher.host.hardware import Gpu
from launcher.preflight.plan.builder import PlanBuilder
from launcher.preflight.plan.devices import is_mig
from launcher.preflight.plan.memory import Conditions, ModelMemory
from launcher.wording import cache_costs, size
from shard_proto.v1.control_pb2 import ReplicaPlan

_USUAL_GPUS_IN_A_MACHINE = 8
_ROUNDINGS = ("none", "int8", "int4")  # the values of `model.quantize`, each smaller than the one before


@dataclass(frozen=True)
class Shortfall:
    builder: PlanBuilder
    replica: ReplicaPlan  # the one that does not fit, with as many ranks as it may have here
    tightest: Gpu  # of that replica's

    def explain(self) -> str:
        return ". ".join([self._sum(), self._whole_model(), self._gpus_needed(), *self._advice()])

    @property
    def _ranks(self) -> int:
        return len(self.replica.devices)

    @property
    def _conditions(self) -> Conditions:
        return self.builder.conditions(self.replica)

    def _sum(self) -> str:
        tokens = self.builder.least_cache_tokens
        needs = self.builder.footprint(self.replica).costliest(tokens)
        states = " and a few recurrent states" if needs.cache.bytes_per_state else ""
        return (
            f"the model does not fit on {_gpus(self._ranks)}: each needs {size(needs.weights)} of weights + "
            f"{size(needs.workspace)} of workspace + {size(needs.cache.bytes_for(tokens))} to cache {tokens} tokens"
            f"{states} = {size(needs.total(tokens))}, but {self.tightest} offers {size(self.replica.memory_budget)} "
            f"({size(self.tightest.free)} free, less the reserve that shards.gpu_memory_fraction leaves)"
        )

    def _whole_model(self) -> str:
        whole = self.builder.memory.footprint(1, self._conditions)
        costs = cache_costs(whole.bytes_per_token, whole.bytes_per_old_token, whole.bytes_per_state)
        everywhere = " on every rank" if self.builder.catalog.spec.has_latent_attention else ""
        return f"The whole model has {size(whole.weights)} of weights, and its cache takes {costs}{everywhere}"

    def _gpus_needed(self) -> str:
        builder = self.builder
        if builder.catalog.spec.via_transformers:
            return (
                "No number of these GPUs would hold it, since it runs through transformers, "
                "on one rank and with every weight as a float"
            )
        if is_mig(self.tightest):
            return "No number of MIG instances would hold it, since they cannot be joined"
        fewest = self._fewest_ranks(builder.memory, builder.least_cache_tokens)
        if fewest is None:
            return f"No number of these GPUs would hold it, since {self._why_more_do_not_help()}"

        text = f"It would take {fewest} such GPUs" if fewest > 1 else "It would take 1 such GPU"
        if builder.config.shards.replicas not in ("auto", 1):
            text += " for each replica"
        if fewest > _USUAL_GPUS_IN_A_MACHINE:
            text += ", all in one machine"
        context = builder.plan.max_context
        if context > builder.least_cache_tokens and builder.config.shards.cache_tokens == "auto":
            for_all = self._fewest_ranks(builder.memory, context)
            if for_all is None:
                text += f", with less than its whole context of {context:,} tokens"
            elif for_all > fewest:
                text += f", or {for_all} for its whole context of {context:,} tokens"
        return text

    def _why_more_do_not_help(self) -> str:
        spec = self.builder.catalog.spec
        tokens = self.builder.least_cache_tokens
        needs = self.builder.memory.footprint(spec.max_ranks, self._conditions).costliest(tokens)
        cache_bytes = needs.cache.bytes_for(tokens)
        if spec.has_latent_attention and cache_bytes > needs.weights:
            return f"every rank holds the whole latent cache, of {size(cache_bytes)}"
        return f"its heads allow only {spec.max_ranks} ranks, and each would still need {size(needs.total(tokens))}"

    def _advice(self) -> Iterator[str]:
        """Each change that is named is known to work."""
        builder = self.builder
        config = builder.config
        tokens = builder.least_cache_tokens
        if config.shards.tensor_parallel != "auto" and self._fewest_ranks(builder.memory, tokens):
            yield f"shards.tensor_parallel allows only {self._ranks}"
        if self._fits(builder.memory, self._conditions, builder.shortest_context):
            room = builder.footprint(self.replica).cache_tokens(self.replica.memory_budget)
            key = "model.max_context" if config.shards.cache_tokens == "auto" else "shards.cache_tokens"
            yield f"It fits here with {key} = {room} or less"
        seats = self._conditions.seats // 2
        while seats and not self._fits(builder.memory, self._conditions._replace(seats=seats), tokens):
            seats //= 2
        if seats:
            yield f"It fits here with shards.max_batch_size = {seats}"
        if rounding := self._advice_on_rounding():
            yield rounding

    def _advice_on_rounding(self) -> str | None:
        """The mildest rounding that fits here, or else the number of GPUs that the strongest takes, if it saves any."""
        builder = self.builder
        stronger = _ROUNDINGS[_ROUNDINGS.index(builder.config.model.quantize) + 1 :]
        if builder.catalog.spec.via_transformers or not stronger:
            return None
        tokens = builder.least_cache_tokens
        strongest = builder.stored_memory.rounded(stronger[-1])
        if self._fits(strongest, self._conditions, tokens):
            milder = (each for each in stronger[:-1] if self._fits_rounded(each))
            return f'It fits here with model.quantize = "{next(milder, stronger[-1])}"'
        fewest = self._fewest_ranks(strongest, tokens)
        if fewest is None or is_mig(self.tightest) or fewest == self._fewest_ranks(builder.memory, tokens):
            return None
        return f'With model.quantize = "{stronger[-1]}" it would take {fewest}'

    def _fits_rounded(self, quantize: str) -> bool:
        rounded = self.builder.stored_memory.rounded(quantize)
        return self._fits(rounded, self._conditions, self.builder.least_cache_tokens)

    def _fits(self, memory: ModelMemory, conditions: Conditions, cache_tokens: int) -> bool:
        return memory.fits(self._ranks, conditions, cache_tokens, self.replica.memory_budget)

    def _fewest_ranks(self, memory: ModelMemory, cache_tokens: int) -> int | None:
        """On cards that offer as much as the tightest. Heads divide unevenly, so one rank more need not be better."""
        for ranks in range(1, self.builder.catalog.spec.max_ranks + 1):
            if memory.fits(ranks, self._conditions, cache_tokens, self.replica.memory_budget):
                return ranks
        return None


def _gpus(count: int) -> str:
    return "1 GPU" if count == 1 else f"{count} GPUs"
