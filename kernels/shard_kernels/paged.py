"""A step's attention metadata for GPU kernels that read the page table themselves. A CUDA graph can replay it."""

from collections.abc import Sequence
from itertools import accumulate
from math import ceil

import numpy
import torch
from torch import Tensor

from shard_kernels.interface import BackendSettings, Span, upload


class PagedMetadata:
    """All its tensors are int32 on the device, and `refill` overwrites them in place, where a graph will read them.

    With `max_keys`, it has room for any later spans of the same lengths that end at or before that position.
    """

    def __init__(self, spans: Sequence[Span], settings: BackendSettings, max_keys: int = 0) -> None:
        self._page_size = settings.page_size
        self._device = settings.device
        self.lengths = [span.length for span in spans]
        self.max_keys = max_keys or max(span.start + span.length for span in spans)

        # The five vectors are views of one, so that one upload fills them all.
        rows = sum(self.lengths)
        sequences = len(spans)
        sizes = [rows, rows, sequences, sequences + 1, sequences + 1]
        self._vectors = torch.empty(sum(sizes), dtype=torch.int32, device=self._device)
        (
            self.positions,  # of each row in its sequence
            self.slots,  # of each row in the cache
            self.key_counts,  # of each sequence, this step's included
            self.first_rows,  # the running sum of the lengths, from 0
            self.first_keys,  # the running sum of the key counts, from 0
        ) = self._vectors.split_with_sizes(sizes)
        self.page_table = self._vectors.new_zeros(sequences, ceil(self.max_keys / self._page_size))
        self._tiles: dict[tuple[int, int], Tensor] = {}
        self.refill(spans)

    def refill(self, spans: Sequence[Span]) -> None:
        self._fill_vectors(spans)
        self._fill_page_table(spans)

    def tiles(self, queries_per_kv_head: int, size: int) -> Tensor:
        """Cuts each sequence's queries into tiles of that size, as [tile, (sequence, first query)].

        A KV head's queries are numbered token by token, and within one token head by head.
        """
        if (queries_per_kv_head, size) not in self._tiles:
            tiles = []
            for sequence, length in enumerate(self.lengths):
                for first_query in range(0, length * queries_per_kv_head, size):
                    tiles.append((sequence, first_query))
            self._tiles[queries_per_kv_head, size] = upload(tiles, torch.int32, self._device)
        return self._tiles[queries_per_kv_head, size]

    def _fill_vectors(self, spans: Sequence[Span]) -> None:
        page_size = self._page_size
        key_counts = [span.start + span.length for span in spans]
        positions = []
        slots = []
        for span, end in zip(spans, key_counts, strict=True):
            for position in range(span.start, end):
                positions.append(position)
                slots.append(span.pages[position // page_size] * page_size + position % page_size)
        first_rows = accumulate(self.lengths, initial=0)
        first_keys = accumulate(key_counts, initial=0)
        vectors = [*positions, *slots, *key_counts, *first_rows, *first_keys]
        self._vectors.copy_(upload(vectors, torch.int32, self._device))

    def _fill_page_table(self, spans: Sequence[Span]) -> None:
        """Columns beyond the longest sequence keep their old pages, which no kernel reads."""
        columns = max(len(span.pages) for span in spans)
        table = numpy.zeros((len(spans), columns), numpy.int32)
        for row, span in zip(table, spans, strict=True):
            row[: len(span.pages)] = span.pages
        self.page_table[:, :columns] = torch.from_numpy(table).to(self._device, non_blocking=True)
