"""Computes the Gated DeltaNet mixer."""

from dataclasses import replace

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
        kernel = DeltaNet(
            key_heads=len(key_heads),
            value_heads=len(value_heads),
            key_dim=spec.key_dim,
            value_dim=spec.value_dim,
            convolution=binder.tensor("convolution").flatten(1),
            decay_rates=binder.tensor("decay_logs").float().exp(),
            step_biases=binder.tensor("step_biases"),
            norm=binder.norm("norm", replace(binder.spec.norm, weight_offset=0.0)),
        )
        self._qkv = binder.projection("query", "key", "value")
        self._gates = binder.projection("output_gate", "strength", "decay")
        self._recurrence = binder.backend.delta_net(kernel)
        self.output = binder.projection("output")

    def allocate(self, size: CacheSize) -> None:
        self._recurrence.allocate(size.states)

    def copy_state(self, source: int, target: int) -> None:
        self._recurrence.copy_state(source, target)

    def mix(self, x: Tensor, step: Step) -> Tensor:
        gates = self._gates(x, step).clone()  # the next product may have the same width
        return self._recurrence(self._qkv(x, step), gates, step.attention_metadata)
