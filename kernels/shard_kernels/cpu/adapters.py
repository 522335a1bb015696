"""Linear layers whose rows have different adapters, in one call of the C++ kernels each."""

from collections.abc import Sequence
from ctypes import Array, addressof

import numpy
import torch
from torch import Tensor
from torch.nn.functional import pad

from shard_kernels.cpu import native
from shard_kernels.cpu.binding import Binding, OutputBuffer
from shard_kernels.interface import ADAPTER_SLOTS, NO_ADAPTER, AdaptableLinear, LinearOp, LowRank
from shard_kernels.packed.scheme import PANEL
from shard_kernels.page_table import Integers

_RANK_UNIT = 4  # kStreams in src/products/matrix.h


class CpuAdapterRows:
    """A step's rows, grouped by their adapters."""

    def __init__(self, slots: Integers) -> None:
        counts = numpy.bincount(slots, minlength=1)
        groups = numpy.stack([numpy.arange(len(counts)), counts.cumsum() - counts, counts], axis=1)
        self._groups = groups[(counts > 0) & (groups[:, 0] != NO_ADAPTER)].astype(numpy.int64)
        self._rows = slots.argsort(kind="stable").astype(numpy.int32)
        self._described = native.AdapterRows(self._groups.ctypes.data, self._rows.ctypes.data, len(self._groups))
        self.address = addressof(self._described)


class CpuAdaptableLinear(AdaptableLinear):
    def __init__(self, binding: Binding, linear: int, out: OutputBuffer, plain: LinearOp) -> None:
        """`linear` is the address of the layer's description."""
        self.plain = plain
        self._binding = binding
        self._linear = linear
        self._out = out
        self._slots: Array[native.LowRank] | None = None  # [slot][matrix], from the first adapter on
        self._slots_address = 0
        self._tensors: dict[int, list[Tensor]] = {}  # by slot, what it points to

    def attach(self, slot: int, terms: Sequence[LowRank | None]) -> None:
        if self._slots is None:
            self._slots = (native.LowRank * ((ADAPTER_SLOTS + 1) * native.MOST_PARTS))()
            self._slots_address = addressof(self._slots)
        kept = self._tensors.setdefault(slot, [])
        for part, term in enumerate(terms):
            if term is not None:
                a, b = _arranged(term)
                kept += (a, b)
                described = native.LowRank(a.data_ptr(), b.data_ptr(), len(a), native.WEIGHT_TYPES.index(a.dtype))
                self._slots[slot * native.MOST_PARTS + part] = described

    def detach(self, slot: int) -> None:
        if self._slots is not None and slot in self._tensors:
            for part in range(native.MOST_PARTS):
                self._slots[slot * native.MOST_PARTS + part] = native.LowRank()
            del self._tensors[slot]

    def __call__(self, x: Tensor, adapted: CpuAdapterRows) -> Tensor:
        if not self._tensors:
            return self.plain(x)
        out = self._out
        rows = x.shape[0]
        if out.rows != rows:
            out.resize(rows)
        kernel = self._binding.library.sk_adapted_linear
        kernel(self._linear, self._slots_address, adapted.address, x.data_ptr(), out.address, rows)
        return out.tensor


def _arranged(term: LowRank) -> tuple[Tensor, Tensor]:
    """Copies, as `LowRank` in src/products/low_rank.h wants them."""
    outputs, rank = term.b.shape
    more_ranks = -rank % _RANK_UNIT
    panels = torch.unflatten(pad(term.b, (0, more_ranks, 0, -outputs % PANEL)), 0, (-1, PANEL))
    return pad(term.a, (0, 0, 0, more_ranks)).contiguous(), panels.mT.contiguous()
