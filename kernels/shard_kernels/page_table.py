"""Where each running sequence has its cache, and which of its tokens a step computes.

A running sequence has a *seat*, which is its row of the page table. A *slot* is one token's place in the cache.
"""

import copy
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy
import torch
from numpy.typing import ArrayLike, NDArray

from shard_kernels.transfer import upload_array

Integers = NDArray[numpy.int64]


class Span(NamedTuple):
    """Consecutive tokens of one sequence, with all of its pages. It describes a step that is made up by hand."""

    start: int
    length: int
    pages: Sequence[int]


class PageTable:
    """int32 [seat, page], on the host and on the device. It is never rebuilt, and only new entries are uploaded.

    Past the end of a sequence, its row holds whatever the seat's last owner left there.
    """

    def __init__(self, seats: int, width: int, page_size: int, device: torch.device) -> None:
        self.width = width
        self.page_size = page_size
        self.host = numpy.zeros((seats, width), numpy.int32)
        self.device = upload_array(self.host, device)

    def write(self, entries: Sequence[int]) -> None:
        """Takes three numbers for each entry: the seat, the index in its row, and the page."""
        if not entries:
            return
        seats, indices, pages = numpy.array(entries).reshape(-1, 3).T
        self.host[seats, indices] = pages
        if not self.device.is_cpu:
            changes = upload_array(numpy.stack([seats * self.width + indices, pages]), self.device.device)
            self.device.view(-1).index_copy_(0, changes[0], changes[1].int())

    def fill(self, seat: int, page: int) -> None:
        """Gives every position of a seat the same page."""
        self.host[seat] = page
        self.device[seat].fill_(page)


def entries_of(spans: Sequence[Span]) -> list[int]:
    """For `PageTable.write`: the pages of these spans, in the first seats."""
    entries: list[int] = []
    for seat, span in enumerate(spans):
        for index, page in enumerate(span.pages):
            entries += (seat, index, page)
    return entries


class Spans:
    """For each sequence of a step, the consecutive tokens that it computes. A row is one such token."""

    def __init__(
        self,
        table: PageTable,
        seats: ArrayLike,
        starts: ArrayLike,
        lengths: ArrayLike,
        *,
        state_slots: ArrayLike | None = None,
        rotary_positions: ArrayLike | None = None,
        last_keys: ArrayLike | None = None,
    ) -> None:
        self.table = table
        self.seats: Integers = numpy.array(seats, numpy.int64)
        self.starts: Integers = numpy.array(starts, numpy.int64)
        self.lengths: Integers = numpy.array(lengths, numpy.int64)
        self.first_rows = running_sum(self.lengths)  # of each span, and then the number of rows
        self.positions = self.starts  # of each row in its sequence
        if self.first_rows[-1] > len(self.starts):
            self.positions = self.starts.repeat(self.lengths) + count_within(self.lengths)
        # Of each span, where its recurrent state is.
        self.state_slots: Integers = self.seats if state_slots is None else numpy.array(state_slots, numpy.int64)
        # Of each row, the last position that it sees where attention sees ahead. That lies in the row's own span, and
        # never falls from one row to the next.
        self.last_keys: Integers = self.positions if last_keys is None else numpy.array(last_keys, numpy.int64)
        self._rotary_positions = rotary_positions

    @property
    def rotary_positions(self) -> Integers:
        """[3, row]: time, and the row and the column in an image. None of them is past the row's position."""
        if self._rotary_positions is None:
            return numpy.array([self.positions] * 3)
        return numpy.array(self._rotary_positions, numpy.int64).reshape(3, -1)

    def in_table(self, table: PageTable) -> Self:
        """The same spans, for the layers whose pages are in another table."""
        spans = copy.copy(self)
        spans.table = table
        return spans

    @classmethod
    def of(cls, spans: Sequence[Span], page_size: int, device: torch.device) -> Self:
        """With a page table of their own."""
        table = PageTable(len(spans), max(len(span.pages) for span in spans), page_size, device)
        table.write(entries_of(spans))
        return cls(table, range(len(spans)), [span.start for span in spans], [span.length for span in spans])

    def __len__(self) -> int:
        return len(self.seats)

    @property
    def slots(self) -> Integers:
        """Of each row in the cache."""
        page_size = self.table.page_size
        indices, offsets = numpy.divmod(self.positions, page_size)
        pages = self.table.host[self.seats.repeat(self.lengths), indices]
        slots: Integers = pages.astype(numpy.int64) * page_size + offsets
        return slots


def running_sum(counts: Integers) -> Integers:
    """It starts at 0, and so has one number more than `counts`."""
    sums = numpy.zeros(len(counts) + 1, numpy.int64)
    counts.cumsum(out=sums[1:])
    return sums


def count_within(counts: Integers) -> Integers:
    """0 up to each count, one run after another: [2, 3] gives [0, 1, 0, 1, 2]."""
    sums = running_sum(counts)
    return numpy.arange(sums[-1], dtype=numpy.int64) - sums[:-1].repeat(counts)
