"""What one step computes, as plain values on the host. It is all that the ranks after the first know of a step.

A row is one token. The rows of all sequences in the batch stand one after another.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

from shard_kernels.page_table import Span, entries_of
from shard_proto.v1.engine_pb2 import Adapter, Crop

_MOST_DRAFTED_IN_A_STEP = 32  # more would gain little, and make every stream wait longer for each step


class ImageRows(NamedTuple):
    """Consecutive rows of a step that take their embeddings from a crop, starting at its `offset`."""

    row: int
    offset: int
    length: int
    crop: Crop


class Batch(NamedTuple):
    tokens: Sequence[int]  # one for each row; a negative one is from `placeholder`
    # One for each sequence: its row of the page table, and the position and the number of its tokens in this step.
    seats: Sequence[int]
    starts: Sequence[int]
    lengths: Sequence[int]
    new_pages: Sequence[int]  # what has changed in the page table since the last batch, as `PageTable.write` takes it
    logit_rows: Sequence[int]  # the rows whose logits are needed, each once, in the order in which they are returned
    images: Sequence[ImageRows] = ()
    rotary_positions: Sequence[int] = ()  # [3, row], flattened; empty if each row's are its position
    new_window_pages: Sequence[int] = ()  # like `new_pages`, if the layers with a window have a table of their own
    state_slots: Sequence[int] = ()  # of each sequence's recurrent state; by default its seat
    adapter_slots: Sequence[int] = ()  # of each sequence's adapter, or `NO_ADAPTER`; empty if none has one
    # What is to be done before the model runs. A batch may have nothing else, and so no rows.
    released_seats: Sequence[int] = ()  # for `Model.release`
    state_copies: Sequence[int] = ()  # for `Model.copy_state`, in order: a source and a target, and so on
    changed_slot: int = 0  # if set, this slot is to get `new_adapter`, or without one to be emptied
    new_adapter: Adapter | None = None

    @classmethod
    def of(
        cls, tokens: Sequence[int], spans: Sequence[Span], logit_rows: Sequence[int], images: Sequence[ImageRows] = ()
    ) -> Self:
        """A batch that no scheduler made. It takes over the first seats and states, and its pages in both tables."""
        starts = [span.start for span in spans]
        lengths = [span.length for span in spans]
        entries = entries_of(spans)
        return cls(tokens, range(len(spans)), starts, lengths, entries, logit_rows, images, new_window_pages=entries)

    @classmethod
    def releasing(cls, seats: Sequence[int]) -> Self:
        return cls((), (), (), (), (), (), released_seats=seats)

    @classmethod
    def changing_adapter(cls, slot: int, adapter: Adapter | None) -> Self:
        return cls((), (), (), (), (), (), changed_slot=slot, new_adapter=adapter)

    @property
    def needs_all_logits(self) -> bool:
        """Whether `logit_rows` is every row in order, so that there is nothing to select."""
        return list(self.logit_rows) == list(range(len(self.tokens)))


def placeholder(sampled_row: int) -> int:
    """Stands for the token that the last step sampled for that row, which so far only the device knows."""
    return ~sampled_row


def pages_for(tokens: int, page_size: int) -> int:
    """How many pages it takes to hold that many tokens."""
    return (tokens + page_size - 1) // page_size


def most_drafted_tokens(max_draft: int) -> int:
    """In one step, of all sequences together, if each may draft up to `max_draft`."""
    return max(max_draft, _MOST_DRAFTED_IN_A_STEP) if max_draft else 0
