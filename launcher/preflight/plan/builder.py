"""A plan in the making, and the steps that the planners for the CPU and for GPUs share."""

import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

from launcher.config import Config
from launcher.errors import StartError
from launcher.host.hardware import Gpu, Hardware
from launcher.preflight.plan.memory import Conditions, Footprint, ModelMemory
from launcher.preflight.plan.settings import given_or
from shard.architecture.catalog import Catalog
from shard.formats.base import PackedFormat
from shard_kernels.selection import Target, select
from shard_proto.v1.control_pb2 import Plan, ReplicaPlan

_USEFUL_CONTEXT = 8192
_LEAST_CONTEXT = 512
_WHOLE_CACHE = 2**31  # More tokens than any cache holds.


@dataclass(frozen=True)
class PlanBuilder:
    config: Config
    hardware: Hardware
    gpus: Sequence[Gpu]  # those that the model may use; with none, it runs on the CPU
    stored_memory: ModelMemory  # of the model as its checkpoint has it
    memory: ModelMemory  # with `model.quantize` applied
    # Until every replica has its cache, `plan.max_context` is the context that is wanted, not the one that fits.
    plan: Plan

    def for_a_trial(self) -> "PlanBuilder":
        """With a copy of the plan, which may be thrown away."""
        return replace(self, plan=deepcopy(self.plan))

    @property
    def adapter_bytes(self) -> int:
        return adapter_bytes(self.plan)

    @property
    def catalog(self) -> Catalog:
        return self.memory.catalog

    @property
    def shortest_context(self) -> int:
        """With less, the model is not worth serving."""
        return min(self.plan.max_context, _LEAST_CONTEXT)

    @property
    def least_cache_tokens(self) -> int:
        """The smallest cache with which the config can be obeyed."""
        if self.config.shards.cache_tokens != "auto":
            return self.config.shards.cache_tokens
        if self.config.model.max_context != "auto":
            return self.plan.max_context
        return self.shortest_context

    @property
    def useful_cache_tokens(self) -> int:
        """A cache of this size is worth more GPUs for each replica."""
        return max(self.least_cache_tokens, min(self.plan.max_context, _USEFUL_CONTEXT))

    def conditions(self, replica: ReplicaPlan) -> Conditions:
        plan = self.plan
        return Conditions(
            replica.weight_dtype,
            replica.compute_dtype,
            plan.max_step_tokens,
            plan.max_batch_size,
            plan.max_context,
            on_gpu=plan.device == "cuda",
            adapter_bytes=self.adapter_bytes,
        )

    def footprint(self, replica: ReplicaPlan) -> Footprint:
        return self.memory.footprint(len(replica.devices), self.conditions(replica))

    def choose_backends(self, replica: ReplicaPlan, device: Target) -> None:
        """`device` describes only the device. What matters about the model and the software is added here."""
        spec = self.catalog.spec
        target = replace(
            device,
            dtype=replica.compute_dtype,
            head_dim=spec.head_dim,
            softcap=bool(spec.attention_softcap),
            sinks=spec.has_sinks,
            latent=spec.has_latent_attention,
            sees_ahead=spec.sees_ahead,
            torch_version=_major_and_minor(self.hardware.torch_version),
            triton_problem=_triton_problem(self.hardware),
        )
        usable, rejected = select(target)
        asked = self.config.shards.backend
        if asked in rejected:
            raise StartError(f"shards.backend is {asked}, but it {rejected[asked]}; these work: {', '.join(usable)}")
        replica.backends.extend(usable if asked == "auto" else [asked])
        replica.rejected.update(rejected)
        replica.triton = "triton" in usable
        if asked == "auto" and target.triton_problem and rejected["triton"] == target.triton_problem:
            warning = f"the slower back end {usable[0]} is used, because triton {target.triton_problem}"
            if warning not in self.plan.warnings:
                self.plan.warnings.append(warning)

    def size_cache(self, replica: ReplicaPlan, tokens: int, prefix_tokens: int = _WHOLE_CACHE) -> None:
        """`tokens` and `prefix_tokens` are what "auto" comes to for the cache and for its reusable part."""
        shards = self.config.shards
        needs = self.footprint(replica)
        replica.cache_is_fixed = shards.cache_tokens != "auto"
        if not self.catalog.spec.generates and tokens >= self.plan.max_context:  # no input stays in the cache
            tokens = self.plan.max_context
            replica.cache_is_fixed = True
        replica.cache_tokens = given_or(shards.cache_tokens, tokens)
        replica.prefix_cache_tokens = given_or(shards.prefix_cache_tokens, prefix_tokens)
        if self.catalog.spec.keeps_own_cache:
            replica.prefix_cache_tokens = 0
        replica.weight_bytes = needs.weights
        replica.total_weight_bytes = sum(rank.weights for rank in needs.ranks)
        replica.quantised = any(isinstance(each, PackedFormat) for each in self.catalog.formats.values())
        replica.cache_bytes = needs.cache_bytes(replica.cache_tokens)
        replica.bytes_per_token = needs.bytes_per_token
        replica.bytes_per_old_token = needs.bytes_per_old_token
        replica.bytes_per_state = needs.bytes_per_state
        if replica.cache_tokens < self.plan.max_context and self.config.model.max_context != "auto":
            raise StartError(
                f"shards.cache_tokens ({shards.cache_tokens}) must hold one request "
                f"of model.max_context ({self.plan.max_context})"
            )


def adapter_bytes(plan: Plan) -> int:
    """What each replica needs to hold all of the model's adapters."""
    return sum(adapter.size for adapter in plan.model.requests.adapters)


def _major_and_minor(version: str) -> tuple[int, ...]:
    numbers = re.findall(r"\d+", version)
    return tuple(map(int, numbers[:2]))


def _triton_problem(hardware: Hardware) -> str | None:
    if not hardware.triton:
        return "needs the triton package; install the extra `triton`"
    if not hardware.c_compiler:
        return "needs a C compiler and Python.h; install gcc and python3-dev"
    return None
