"""Partial LoRA: low-rank terms that a projection adds only at some rows, so that they cannot be merged into it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from shard.models.step import Step
from shard_kernels.interface import Backend, Linear
from shard_kernels.torch_ops import ACTIVATIONS, TorchOps
from shard_kernels.weights import FloatWeight


class Lora(NamedTuple):
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]


class AdaptedProjection:
    """The base's product, plus B(A(x)) at the rows of the step's `adapter_mask`, before any activation."""

    def __init__(self, backend: Backend, base: Linear, adapters: Sequence[Lora]) -> None:
        """`adapters` has one for each matrix of the base. The base is not kept, since a back end may copy it."""
        self._activation = base.activation
        self._gated = base.gated
        self._base = backend.linear(replace(base, activation=None, gated=False))
        self._terms = [
            (backend.linear(Linear([FloatWeight(lora.a)])), backend.linear(Linear([FloatWeight(lora.b)])))
            for lora in adapters
        ]
        self._ops = TorchOps()

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        if step.adapter_mask is None:
            out = self._base(x)
        else:
            # These products may share their result buffers, hence the clones, and the base's product last.
            terms = torch.cat([lora_b(lora_a(x).clone()).clone() for lora_a, lora_b in self._terms], dim=1)
            out = self._base(x).add_(terms.masked_fill_(~step.adapter_mask, 0))
        return self._ops.gate(self._activation, out) if self._gated else ACTIVATIONS[self._activation](out)
