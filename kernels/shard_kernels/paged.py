"""What the back ends share whose attention kernels read the page table themselves. A CUDA graph can replay a step."""

import pkgutil
from collections.abc import Callable
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from shard_kernels.eager import EagerBackend
from shard_kernels.interface import BackendSettings
from shard_kernels.page_table import Spans
from shard_kernels.selection import FUSED_OPS
from shard_kernels.transfer import upload_array

Derivation = Callable[[Spans], NDArray[Any] | None]
"""Works out a table of integers that a kernel needs, or None if the step has no use for one. It must be hashable."""


class PagedMetadata:
    """Its tensors are int32 on the device. `refill` overwrites them in place, where a graph will read them."""

    def __init__(self, spans: Spans, device: torch.device, *, is_replayed: bool = False) -> None:
        self.spans = spans
        self.is_replayed = is_replayed  # then the shape of a derived table may depend on the spans' lengths only
        self._device = device
        self._tables: dict[Derivation, Tensor | None] = {}
        self.positions, self.slots = self.derive_always(_positions_and_slots)

    @property
    def rotary_positions(self) -> Tensor:
        return self.derive_always(_rotary_positions)

    @property
    def last_keys(self) -> Tensor:
        return self.derive_always(_last_keys)

    def derive(self, derivation: Derivation) -> Tensor | None:
        """The table is worked out once for all layers, and again at each `refill`."""
        if derivation not in self._tables:
            self._tables[derivation] = self._upload(derivation)
        return self._tables[derivation]

    def derive_always(self, derivation: Callable[[Spans], NDArray[Any]]) -> Tensor:
        table = self.derive(derivation)
        assert table is not None
        return table

    def refill(self, spans: Spans) -> None:
        """The new spans must have the lengths and the page table of the first."""
        self.spans = spans
        for derivation, table in self._tables.items():
            if table is not None:
                refilled = self._upload(derivation)
                assert refilled is not None
                table.copy_(refilled)

    def _upload(self, derivation: Derivation) -> Tensor | None:
        table = derivation(self.spans)
        return None if table is None else upload_array(table.astype(numpy.int32), self._device)


def _positions_and_slots(spans: Spans) -> NDArray[Any]:
    return numpy.array([spans.positions, spans.slots])


def _rotary_positions(spans: Spans) -> NDArray[Any]:
    return spans.rotary_positions


def _last_keys(spans: Spans) -> NDArray[Any]:
    return spans.last_keys


class PagedBackend(EagerBackend):
    def __init__(self, settings: BackendSettings) -> None:
        super().__init__(settings)
        if settings.triton:
            self.ops = pkgutil.resolve_name(FUSED_OPS)()

    def begin(self, spans: Spans) -> PagedMetadata:
        return PagedMetadata(spans, self.settings.device)

    def begin_replayed(self, spans: Spans) -> PagedMetadata:
        """With room for any later spans of the same lengths."""
        return PagedMetadata(spans, self.settings.device, is_replayed=True)
