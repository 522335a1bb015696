"""Loads parameters and binds them to the back end's operations, for the parts that are made of those."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from shard.architecture.layers.norm import NormSpec
from shard.architecture.rope import Rope
from shard.architecture.sharding import RankShare
from shard.architecture.spec import ModelSpec
from shard.models.layers.partial_lora import PartialLora
from shard.models.loader import Loader
from shard.models.model import AdaptableLayer
from shard.models.step import Step
from shard_kernels.interface import AttentionOp, Backend, Linear, LowRank, Norm, NormOp

Projection = Callable[[Tensor, Step], Tensor]
"""A linear layer. It takes the step because adapters apply to some of its rows."""


@dataclass(frozen=True)
class Binder:
    spec: ModelSpec
    share: RankShare
    loader: Loader
    backend: Backend
    max_context: int
    prefix: str = ""  # of the keys in the parameter table
    _rotary_tables: dict[Rope, Tensor] = field(default_factory=dict)  # shared by all binders of a model
    attention_ops: list[AttentionOp] = field(default_factory=list)  # likewise, those of the layers so far
    adaptable_layers: list[AdaptableLayer] = field(default_factory=list)  # likewise, all projections so far

    def within(self, name: str) -> "Binder":
        """For one layer, or one part of it, whose keys then need no prefix."""
        return replace(self, prefix=f"{self.prefix}{name}.")

    def tensor(self, key: str) -> Tensor:
        return self.loader.tensor(self.prefix + key)

    def norm(self, key: str, kind: NormSpec | None = None) -> Norm:
        """By default it is of the kind that the model has throughout."""
        kind = kind or self.spec.norm
        weight = self.loader.tensor(f"{self.prefix}{key}.weight").float() + kind.weight_offset
        bias = self.loader.tensor(f"{self.prefix}{key}.bias") if kind.centered else None
        return Norm(weight, bias, kind.eps, kind.centered)

    def norm_op(self, key: str, kind: NormSpec | None = None) -> NormOp:
        return self.backend.norm(self.norm(key, kind))

    def projection(self, *keys: str, activation: str | None = None, gated: bool = False) -> Projection:
        """The matrices of these keys as one product. `Linear` says what several of them, and `gated`, mean."""
        names = [self.prefix + key for key in keys]
        weights = [self.loader.matrix(name) for name in names]
        biases = [bias for bias in map(self.loader.bias, names) if bias is not None]
        linear = Linear(weights, biases, activation, gated)
        if not self.spec.adapter_rank:
            return self._adaptable(names, linear)
        base = self._adaptable(names, replace(linear, activation=None, gated=False))
        return PartialLora(self.backend, linear, base, [self._partial_term(name) for name in names])

    def rotary_table(self, rope: Rope) -> Tensor:
        """For `Attention.rotary`. Layers with the same RoPE share one."""
        if rope not in self._rotary_tables:
            self._rotary_tables[rope] = make_rotary_table(rope, self.max_context).to(self.backend.settings.device)
        return self._rotary_tables[rope]

    def _adaptable(self, names: list[str], linear: Linear) -> Projection:
        layer = self.backend.adaptable_linear(linear)
        self.adaptable_layers.append(([self.loader.slice_of(name) for name in names], layer))
        plain = layer.plain
        return lambda x, step: plain(x) if step.adapted is None else layer(x, step.adapted)

    def _partial_term(self, name: str) -> LowRank:
        return LowRank(self.loader.tensor(f"{name}.lora_a"), self.loader.tensor(f"{name}.lora_b"))


def make_rotary_table(rope: Rope, positions: int) -> Tensor:
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), torch.tensor(rope.frequencies))
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(rope.magnitude)
