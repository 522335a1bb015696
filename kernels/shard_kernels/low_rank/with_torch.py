"""A layer's LoRA terms in plain PyTorch, with as few launches for many adapters as for one.

The terms of all adapters stand side by side. Every row goes down through all of them, and what belongs to other
adapters than its own is zeroed before the way up. So nothing is gathered, and the host reads no tensor.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from shard_kernels.interface import AdaptableLinear, LinearOp, LowRank
from shard_kernels.page_table import Integers
from shard_kernels.transfer import upload_array


class _Stack(NamedTuple):
    """The terms of one matrix."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [rank, outputs]
    slots: Integers  # [rank]: whose each is


class StackedTerms(AdaptableLinear):
    def __init__(self, product: LinearOp, finish: LinearOp, outputs: Sequence[int], device: torch.device) -> None:
        """`product` has so many outputs for each matrix, and `finish` is the activation."""
        self.plain = lambda x: finish(product(x))
        self._product = product
        self._finish = finish
        self._outputs = list(outputs)
        self._device = device
        self._stacks: dict[int, _Stack] = {}  # by matrix, in order
        self._down: tuple[Tensor, Tensor] | None = None  # `a` and `slots` of all the stacks, on the device

    def attach(self, slot: int, terms: Sequence[LowRank | None]) -> None:
        stacks = dict(self._stacks)
        for part, term in enumerate(terms):
            if term is None:
                continue
            new = _Stack(term.a.to(self._device), term.b.T.contiguous().to(self._device), numpy.full(len(term.a), slot))
            if old := stacks.get(part):
                new = _Stack(torch.cat([old.a, new.a]), torch.cat([old.b, new.b]), numpy.append(old.slots, new.slots))
            stacks[part] = new
        self._adopt(stacks)

    def detach(self, slot: int) -> None:
        if not any(slot in stack.slots for stack in self._stacks.values()):
            return
        stacks = {}
        for part, stack in self._stacks.items():
            (kept,) = (stack.slots != slot).nonzero()
            if len(kept):
                on_device = upload_array(kept, self._device)
                stacks[part] = _Stack(stack.a[on_device], stack.b[on_device], stack.slots[kept])
        self._adopt(stacks)

    def __call__(self, x: Tensor, adapted: Tensor) -> Tensor:
        out = self._product(x)
        if self._down is not None:
            a, slots = self._down
            inner = (x @ a.T).masked_fill_(adapted != slots, 0)
            of_matrices = out.split_with_sizes(self._outputs, dim=1)
            of_stacks = inner.split_with_sizes([len(stack.slots) for stack in self._stacks.values()], dim=1)
            for (part, stack), own in zip(self._stacks.items(), of_stacks, strict=True):
                of_matrices[part].addmm_(own, stack.b)
        return self._finish(out)

    def _adopt(self, stacks: dict[int, _Stack]) -> None:
        """Nothing changes until all has been allocated, so that a lack of memory leaves the other adapters intact."""
        if not stacks:
            self._stacks = {}
            self._down = None
            return
        parts = sorted(stacks)
        a = torch.cat([stacks[part].a for part in parts])
        slots = upload_array(numpy.concatenate([stacks[part].slots for part in parts]), self._device)
        views = a.split_with_sizes([len(stacks[part].slots) for part in parts])
        self._stacks = {part: stacks[part]._replace(a=view) for part, view in zip(parts, views, strict=True)}
        self._down = a, slots
