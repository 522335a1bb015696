"""Computes the feed-forward parts that have experts."""

import torch
from torch import Tensor

from shard.architecture.layers.mixture import MixtureSpec, SideBySideSpec
from shard.models.layers.base import FeedForward
from shard.models.layers.binder import Binder
from shard.models.layers.mlp import Mlp
from shard.models.step import Step
from shard_kernels.experts.definition import Choices, Expert, Experts, Router
from shard_kernels.interface import Norm


class Mixture(FeedForward):
    """Every rank runs the router on the same numbers, and so makes the same choices."""

    def __init__(self, spec: MixtureSpec, binder: Binder) -> None:
        self.choose = binder.backend.router(_load_router(spec, binder))
        experts = [_load_expert(binder.within(str(index))) for index in range(spec.experts)]
        self._experts = binder.backend.experts(Experts(experts, spec.activation, spec.routing.top_k))
        self._shared = Mlp(spec.shared, binder.within("shared")) if spec.shared else None
        self._shared_gate = binder.projection("shared_gate", activation="sigmoid") if spec.names.shared_gate else None

    def forward(self, x: Tensor, step: Step) -> Tensor:
        return self.apply(x, self.choose(x), step)

    def apply(self, x: Tensor, choices: Choices, step: Step) -> Tensor:
        out = self._experts(x, choices)
        if self._shared is None:
            return out
        shared = self._shared.forward(x, step)
        if self._shared_gate:
            shared *= self._shared_gate(x, step)
        return out.add_(shared)


class SideBySide(FeedForward):
    """It takes the hidden state without any norm. Its two results go through one all-reduce, one above the other."""

    def __init__(self, spec: SideBySideSpec, binder: Binder) -> None:
        scale = binder.tensor("router_scale").float() * binder.spec.hidden_size**-0.5
        self._before_router = binder.backend.norm(Norm(scale, None, binder.spec.norm.eps, centered=False))
        self._before_dense = binder.norm_op("before_dense")
        self._dense = Mlp(spec.dense, binder.within("dense"))
        self._after_dense = binder.norm_op("after_dense")
        self._before_mixture = binder.norm_op("before_mixture")
        self._mixture = Mixture(spec.mixture, binder.within("mixture"))
        self._after_mixture = binder.norm_op("after_mixture")

    def forward(self, x: Tensor, step: Step) -> Tensor:
        choices = self._mixture.choose(self._before_router(x, None))
        of_experts = self._mixture.apply(self._before_mixture(x, None), choices, step)
        return torch.cat([self._dense.forward(self._before_dense(x, None), step), of_experts])

    def finish(self, summed: Tensor) -> Tensor:
        dense, of_experts = summed.chunk(2)
        dense.copy_(self._after_dense(dense, None))
        return dense.add_(self._after_mixture(of_experts, None))


def _load_router(spec: MixtureSpec, binder: Binder) -> Router:
    routing = spec.routing
    scales = binder.tensor("expert_scales").float() if spec.names.expert_scales else torch.ones(spec.experts)
    is_scaled = spec.names.expert_scales or routing.scale != 1
    return Router(
        weight=binder.loader.floats(f"{binder.prefix}router"),
        top_k=routing.top_k,
        bias=binder.loader.bias(f"{binder.prefix}router"),
        scoring=routing.scoring,
        choice_bias=binder.tensor("choice_bias") if spec.names.choice_bias else None,
        groups=routing.groups,
        top_groups=routing.top_groups,
        renormalizes=routing.renormalizes,
        scales=scales * routing.scale if is_scaled else None,
    )


def _load_expert(binder: Binder) -> Expert:
    keys = [binder.prefix + key for key in ("gate", "up", "down")]
    gate, up, down = map(binder.loader.matrix, keys)
    return Expert(gate, up, down, *map(binder.loader.bias, keys))
