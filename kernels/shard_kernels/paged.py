"""A step as GPU kernels that read the page table themselves want it, and as a CUDA graph can replay it."""

from collections.abc import Sequence
from itertools import accumulate

import numpy
import torch
from torch import Tensor

from shard_kernels.interface import BackendSettings, Span, upload


class PagedStep:
    """All of it is int32 on the device. With `max_keys` it has room for any later spans of the same lengths."""

    def __init__(self, spans: Sequence[Span], settings: BackendSettings, max_keys: int = 0) -> None:
        self._page_size, self._device = settings.page_size, settings.device
        self.lengths = [span.length for span in spans]
        self.max_keys = max_keys or max(span.start + span.length for span in spans)
        rows, count = sum(self.lengths), len(spans)
        self._numbers = torch.empty(2 * rows + 3 * count + 2, dtype=torch.int32, device=self._device)
        parts = self._numbers.split_with_sizes([rows, rows, count, count + 1, count + 1])
        self.positions, self.slots, self.key_counts, self.first_rows, self.first_keys = parts
        self.page_table = self._numbers.new_zeros(count, -(-self.max_keys // self._page_size))
        self._tiles: dict[tuple[int, int], Tensor] = {}
        self.refill(spans)

    def refill(self, spans: Sequence[Span]) -> None:
        size, ends = self._page_size, [span.start + span.length for span in spans]
        places = [(span.pages, at) for span in spans for at in range(span.start, span.start + span.length)]
        numbers = [at for _, at in places] + [pages[at // size] * size + at % size for pages, at in places]
        numbers += [*ends, 0, *accumulate(self.lengths), 0, *accumulate(ends)]
        table = numpy.zeros((len(spans), max(len(span.pages) for span in spans)), numpy.int32)
        for row, span in zip(table, spans, strict=True):
            row[: len(span.pages)] = span.pages
        self._numbers.copy_(upload(numbers, torch.int32, self._device))
        self.page_table[:, : table.shape[1]] = torch.from_numpy(table).to(self._device, non_blocking=True)

    def tiles(self, group: int, size: int) -> Tensor:
        """[tile, (sequence, first query)], where a KV head's queries count token by token, head by head."""
        if (group, size) not in self._tiles:
            pairs = [(index, at) for index, length in enumerate(self.lengths) for at in range(0, length * group, size)]
            self._tiles[group, size] = upload(pairs, torch.int32, self._device)
        return self._tiles[group, size]
