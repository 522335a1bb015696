"""What the planners for CPU and GPUs both start from."""

import re
from dataclasses import dataclass, replace

from launcher.config import Config
from launcher.errors import StartError
from launcher.host.hardware import Hardware
from launcher.preflight.plan.memory import Footprint, footprint
from shard.architecture.catalog import Catalog
from shard_kernels.selection import Target, select
from shard_proto.v1.control_pb2 import Plan, ReplicaPlan

USEFUL_CONTEXT = 8192
LEAST_CONTEXT = 512
_ALL = 2**31


@dataclass(frozen=True)
class Planning:
    config: Config
    hardware: Hardware
    catalog: Catalog
    plan: Plan  # being filled in; max_context is what is wanted until the planner lowers it

    @property
    def least_tokens(self) -> int:
        """The smallest cache with which the config can be obeyed."""
        if self.config.shards.cache_tokens != "auto":
            return self.config.shards.cache_tokens
        return (
            min(self.plan.max_context, LEAST_CONTEXT)
            if self.config.model.max_context == "auto"
            else self.plan.max_context
        )

    @property
    def useful_tokens(self) -> int:
        return max(self.least_tokens, min(self.plan.max_context, USEFUL_CONTEXT))

    def footprint(self, group: ReplicaPlan) -> Footprint:
        plan, dtypes = self.plan, (group.weight_dtype, group.compute_dtype)
        sizes = plan.max_step_tokens, plan.max_batch_size
        return footprint(
            self.catalog, len(group.devices), *dtypes, *sizes, gpu=plan.device == "cuda", quantize=plan.quantize
        )

    def choose_backends(self, group: ReplicaPlan, target: Target) -> None:
        spec, hardware, forced = self.catalog.spec, self.hardware, self.config.shards.backend
        target = replace(
            target,
            dtype=group.compute_dtype,
            head_dim=spec.head_dim,
            softcap=bool(spec.attention_softcap),
            torch_version=tuple(map(int, re.findall(r"\d+", hardware.torch_version)[:2])),
            triton_problem=_triton_problem(hardware),
        )
        usable, rejected = select(target)
        if forced in rejected:
            raise StartError(f"shards.backend is {forced}, but it {rejected[forced]}; these work: {', '.join(usable)}")
        group.backends.extend(usable if forced == "auto" else [forced])
        group.rejected.update(rejected)
        group.triton = "triton" in usable

    def size_cache(self, group: ReplicaPlan, needs: Footprint, affordable: int, for_prefixes: int = _ALL) -> None:
        given, plan = self.config.shards.cache_tokens, self.plan
        kept = self.config.shards.prefix_cache_tokens
        group.prefix_cache_tokens = for_prefixes if kept == "auto" else kept
        group.cache_is_fixed = given != "auto"
        group.cache_tokens = affordable if given == "auto" else given
        group.weight_bytes, group.cache_bytes = needs.weights, group.cache_tokens * needs.per_token
        if group.cache_tokens < plan.max_context and self.config.model.max_context != "auto":
            raise StartError(
                f"shards.cache_tokens ({given}) must hold one request of model.max_context ({plan.max_context})"
            )


def _triton_problem(hardware: Hardware) -> str | None:
    if not hardware.triton:
        return "needs the triton package; install the extra `triton`"
    return None if hardware.c_compiler else "needs a C compiler and Python.h; install gcc and python3-dev"
