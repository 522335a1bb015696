"""Partial LoRA: low-rank terms that a projection adds only at image positions, so that they cannot be merged."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shard_kernels.eager import SmallSteps
from shard_kernels.interface import Backend, Linear, LinearOp


class Adapters:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.mask: Tensor | None = None  # [rows, 1], while a step has image rows

    def linear(self, base: Linear, pairs: Sequence[tuple[Tensor, Tensor]]) -> LinearOp:
        """`pairs` has the narrowing and the widening matrix for each of the base's."""
        bind, steps = self._backend.linear, SmallSteps()
        product = bind(replace(base, activation=None, gated=False))
        terms = [(bind(Linear([narrow])), bind(Linear([widen]))) for narrow, widen in pairs]
        activation, gated = base.activation, base.gated  # not `base`, whose matrices a back end may have copied

        def run(x: Tensor) -> Tensor:
            if self.mask is None:
                out = product(x)
            else:  # with clones, since these operations may share their buffers
                extra = torch.cat([widen(narrow(x).clone()).clone() for narrow, widen in terms], dim=1)
                out = product(x).add_(extra.masked_fill_(~self.mask, 0))
            return steps.gate(activation, out) if gated else out

        return run
