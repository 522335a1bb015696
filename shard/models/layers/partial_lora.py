"""XComposer's partial LoRA: terms that a projection adds only at the rows of images, so that they cannot be merged.

They are part of the checkpoint and as large as a tenth of it, so they are multiplied in place, like other matrices.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shard.models.step import Step
from shard_kernels.interface import Backend, Linear, LowRank
from shard_kernels.torch_ops import ACTIVATIONS, TorchOps
from shard_kernels.weights import FloatWeight


class PartialLora:
    """The base's product, plus B(A(x)) at the rows of the step's `image_mask`, before any activation."""

    def __init__(
        self, backend: Backend, linear: Linear, base: Callable[[Tensor, Step], Tensor], terms: Sequence[LowRank]
    ) -> None:
        """`base` computes `linear` without its activation. `terms` has one for each of its matrices."""
        self._activation = linear.activation
        self._gated = linear.gated
        self._base = base
        self._terms = [
            (backend.linear(Linear([FloatWeight(term.a)])), backend.linear(Linear([FloatWeight(term.b)])))
            for term in terms
        ]
        self._ops = TorchOps()

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        if step.image_mask is None:
            out = self._base(x, step)
        else:
            # These products may share their result buffers, hence the clones, and the base's product last.
            terms = torch.cat([lora_b(lora_a(x).clone()).clone() for lora_a, lora_b in self._terms], dim=1)
            out = self._base(x, step).add_(terms.masked_fill_(~step.image_mask, 0))
        return self._ops.gate(self._activation, out) if self._gated else ACTIVATIONS[self._activation](out)
