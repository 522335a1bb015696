"""A plan in the making, and the steps that the planners for the CPU and for GPUs share."""

import re
from dataclasses import dataclass, replace

from launcher.config import Config
from launcher.errors import StartError
from launcher.host.hardware import Hardware
from launcher.preflight.plan.memory import Footprint, Tower, footprint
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
    catalog: Catalog  # with `model.quantize` applied
    # Until every replica has its cache, `plan.max_context` is the context that is wanted, not the one that fits.
    plan: Plan
    tower: Tower

    @property
    def least_cache_tokens(self) -> int:
        """The smallest cache with which the config can be obeyed."""
        if self.config.shards.cache_tokens != "auto":
            return self.config.shards.cache_tokens
        if self.config.model.max_context != "auto":
            return self.plan.max_context
        return min(self.plan.max_context, _LEAST_CONTEXT)

    @property
    def useful_cache_tokens(self) -> int:
        """A cache of this size is worth more GPUs for each replica."""
        return max(self.least_cache_tokens, min(self.plan.max_context, _USEFUL_CONTEXT))

    def footprint(self, replica: ReplicaPlan) -> Footprint:
        return footprint(
            self.catalog,
            self.tower,
            len(replica.devices),
            replica.weight_dtype,
            replica.compute_dtype,
            self.plan.max_step_tokens,
            self.plan.max_batch_size,
            gpu=self.plan.device == "cuda",
        )

    def choose_backends(self, replica: ReplicaPlan, device: Target) -> None:
        """`device` describes only the device. What matters about the model and the software is added here."""
        spec = self.catalog.spec
        target = replace(
            device,
            dtype=replica.compute_dtype,
            head_dim=spec.head_dim,
            softcap=bool(spec.attention_softcap),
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
        replica.cache_tokens = given_or(shards.cache_tokens, tokens)
        replica.prefix_cache_tokens = given_or(shards.prefix_cache_tokens, prefix_tokens)
        replica.weight_bytes = needs.weights
        replica.quantised = any(isinstance(each, PackedFormat) for each in self.catalog.formats.values())
        replica.cache_bytes = replica.cache_tokens * needs.per_token
        if replica.cache_tokens < self.plan.max_context and self.config.model.max_context != "auto":
            raise StartError(
                f"shards.cache_tokens ({shards.cache_tokens}) must hold one request "
                f"of model.max_context ({self.plan.max_context})"
            )


def _major_and_minor(version: str) -> tuple[int, ...]:
    numbers = re.findall(r"\d+", version)
    return tuple(map(int, numbers[:2]))


def _triton_problem(hardware: Hardware) -> str | None:
    if not hardware.triton:
        return "needs the triton package; install the extra `triton`"
    if not hardware.c_compiler:
        return "needs a C compiler and Python.h; install gcc and python3-dev"
    return None
