"""Which tokens each sequence holds, and how often it has generated each. Penalties need both at every step."""

from collections.abc import Sequence

import numpy
import torch

from shard.sampling.state import SamplingRow, SamplingState
from shard_kernels.interface import lazy_zeros
from shard_kernels.transfer import upload_array

_PER_GENERATED = 2  # the lowest bit says whether a token is in the prompt
_LARGEST = 1 << 14  # a count stops here, which leaves an int16 room for what one step adds


class TokenCounts:
    """A row for each seat, on the device. It is written whole when its owner changes, and then grows by increments."""

    def __init__(self, seats: int, draft_rows: int, vocab_size: int, device: torch.device) -> None:
        # As `SamplingRequest.counts`. The rows after the seats hold copies, to which drafted tokens are added.
        self.table = lazy_zeros((seats + draft_rows, vocab_size), torch.int16, device)
        self._vocab_size = vocab_size
        self._owners: list[SamplingState | None] = [None] * seats
        self._counted = [0] * seats  # how many of its owner's tokens

    def update(self, rows: Sequence[SamplingRow]) -> list[int]:
        """Brings the counts of these rows up to date, and returns where each is in the table."""
        counted = self._counted
        table_rows = []
        increments: list[int] = []  # as indices into the flattened table
        drafting: list[SamplingRow] = []
        for row in rows:
            if row.draft:
                table_rows.append(len(self._owners) + len(drafting))
                drafting.append(row)
                continue
            state = row.state
            seat = row.seat
            if self._owners[seat] is not state:
                self._hand_over(seat, state)
            while counted[seat] < len(state.tokens):
                increments.append(seat * self._vocab_size + state.tokens[counted[seat]])
                counted[seat] += 1
            table_rows.append(seat)
        self._add(increments)
        self._copy_with_drafts(drafting)
        return table_rows

    def _hand_over(self, seat: int, state: SamplingState) -> None:
        tokens = numpy.array(state.tokens, numpy.int64)
        generated, times = numpy.unique(tokens[state.prompt_length :], return_counts=True)
        # A prompt may have tokens that the model can read but not write, such as an image's.
        counts = numpy.zeros(max(self._vocab_size, tokens.max() + 1), numpy.int16)
        counts[tokens[: state.prompt_length]] = 1
        counts[generated] = numpy.minimum(counts[generated] + _PER_GENERATED * times, _LARGEST)
        self.table[seat] = upload_array(counts[: self._vocab_size], self.table.device)
        self._owners[seat] = state
        self._counted[seat] = len(tokens)

    def _copy_with_drafts(self, rows: Sequence[SamplingRow]) -> None:
        """Each follows a row of the same sequence without a draft, which has brought its seat up to date."""
        if not rows:
            return
        first = len(self._owners)
        seats = upload_array(numpy.array([row.seat for row in rows]), self.table.device)
        self.table[first : first + len(rows)] = self.table.index_select(0, seats)
        increments: list[int] = []
        for table_row, row in enumerate(rows, first):
            increments += (table_row * self._vocab_size + token for token in row.draft if token < self._vocab_size)
        self._add(increments)

    def _add(self, increments: list[int]) -> None:
        if not increments:
            return
        indices = upload_array(numpy.array(increments), self.table.device)
        counts = self.table.view(-1)
        counts.index_add_(0, indices, counts.new_full((len(increments),), _PER_GENERATED))
        counts.index_copy_(0, indices, counts.index_select(0, indices).clamp_(max=_LARGEST))
