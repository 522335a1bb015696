"""Computes the Gated DeltaNet mixer."""

from dataclasses import replace

import torch
from torch import Tensor

from shard.architecture.cache import CacheSize
from shard.architecture.layers.delta_net import DeltaNetSpec
from shard.models.layers.base import Mixer
from shard.models.layers.binder import Binder
from shard.models.step import Step
from shard_kernels.interface import DeltaNet


class GatedDeltaNet(Mixer):
    def __init__(self, spec: DeltaNetSpec, binder: Binder) -> None:
        key_heads, value_heads = spec.heads_of(binder.share)
        stored_rates = binder.tensor("decay_rates").float()
        kernel = DeltaNet(
            key_heads=len(key_heads),
            value_heads=len(value_heads),
            key_dim=spec.key_dim,
            value_dim=spec.value_dim,
            convolution=binder.tensor("convolution").flatten(1),
            decay_rates=-stored_rates if spec.negates_rates else stored_rates.exp(),
            step_biases=binder.tensor("step_biases"),
            norm=binder.norm("norm", replace(binder.spec.norm, weight_offset=0.0)),
        )
        self._qkv = binder.projection("query", "key", "value")
        self._gates = binder.projection("output_gate", "strength", "decay")
        self._recurrence = binder.backend.delta_net(kernel)
        self._value_dim = spec.value_dim
        self._outputs = [binder.projection(f"output.{index}") for index in range(spec.rounds)]
        self.output = self._outputs[0] if spec.rounds == 1 else self._sum_of_rounds

    def allocate(self, size: CacheSize) -> None:
        self._recurrence.allocate(size.states)

    def copy_state(self, source: int, target: int) -> None:
        self._recurrence.copy_state(source, target)

    def mix(self, x: Tensor, step: Step) -> Tensor:
        gates = self._gates(x, step).clone()  # the next product may have the same width
        return self._recurrence(self._qkv(x, step), gates, step.attention_metadata)

    def _sum_of_rounds(self, mixed: Tensor, step: Step) -> Tensor:
        rounds = torch.unflatten(mixed, 1, (-1, len(self._outputs), self._value_dim)).unbind(2)
        terms = (output(x.flatten(1).contiguous(), step) for output, x in zip(self._outputs, rounds, strict=True))
        total = next(terms).clone()  # the next product overwrites it
        for term in terms:
            total += term
        return total
