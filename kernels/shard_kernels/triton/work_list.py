"""Cuts a step's attention into pieces of about equal work, so that it does not last as long as its longest context.

A KV head's queries are numbered token by token, and within one token head by head. A *tile* is some consecutive ones of
one sequence. A *piece* is a tile with a range of the keys that it sees, and is one program's work for each KV head.
"""

from dataclasses import dataclass

import numpy

from shard_kernels.packed.scheme import round_up
from shard_kernels.page_table import Integers, Spans, count_within, running_sum

SMALL_TILE = 16  # queries; the least that the tensor cores take
PIECE_FIELDS = 9

_MOST_PIECES_OF_A_TILE = 64
_LEAST_KEYS_IN_A_PIECE = 128
_KEY_ALIGNMENT = 64
# About how many programs fill a large GPU. One with a large tile takes most of a multiprocessor.
_PROGRAMS_WITH_SMALL_TILES = 1024
_PROGRAMS_WITH_LARGE_TILES = 256


@dataclass(frozen=True)
class WorkList:
    """Calling it gives the pieces, as a table with the fields that `paged_attention` reads.

    A step has two lists: one of small tiles, for the sequences that decode, and one of large tiles for the others.
    """

    kv_heads: int
    group: int  # how many query heads share each KV head
    window: int
    tile_size: int
    is_padded: bool  # with empty pieces, to a length that depends only on the number of tiles
    sees_ahead: bool = False

    def __call__(self, spans: Spans) -> Integers | None:
        queries = spans.lengths * self.group
        is_small = (spans.lengths == 1) | (queries <= SMALL_TILE)
        is_listed = is_small if self.tile_size == SMALL_TILE else ~is_small
        tile_counts = numpy.where(is_listed, _ceil_div(queries, self.tile_size), 0)
        span = numpy.arange(len(spans)).repeat(tile_counts)  # from here on, each array has a number for each tile
        if not len(span):
            return None

        first_query = count_within(tile_counts) * self.tile_size
        end_query = numpy.minimum(first_query + self.tile_size, queries[span])
        start = spans.starts[span]
        last_row = spans.first_rows[span] + (end_query - 1) // self.group
        end_key = (spans.last_keys if self.sees_ahead else spans.positions)[last_row] + 1
        first_key = numpy.zeros_like(start)
        if self.window:
            first_key = numpy.maximum(0, start + first_query // self.group + 1 - self.window)

        keys = end_key - first_key
        piece_keys = self._keys_in_a_piece(keys)
        piece_counts = _ceil_div(keys, piece_keys)
        tiles = numpy.array(
            [
                spans.seats[span],
                spans.first_rows[span],
                start,
                first_query,
                end_query,
                first_key,
                end_key,
                running_sum(piece_counts)[:-1],
                piece_counts,
            ]
        )
        pieces = tiles.repeat(piece_counts, axis=1)
        first_keys, end_keys = pieces[5:7]
        first_keys += count_within(piece_counts) * piece_keys
        numpy.minimum(end_keys, first_keys + piece_keys, out=end_keys)

        most_pieces = min(len(span) + self._pieces_wanted, len(span) * _MOST_PIECES_OF_A_TILE)
        table = numpy.zeros((most_pieces if self.is_padded else len(first_keys), PIECE_FIELDS), numpy.int64)
        table[: len(first_keys)] = pieces.T
        return table

    @property
    def _pieces_wanted(self) -> int:
        programs = _PROGRAMS_WITH_SMALL_TILES if self.tile_size == SMALL_TILE else _PROGRAMS_WITH_LARGE_TILES
        return max(1, programs // self.kv_heads)

    def _keys_in_a_piece(self, keys: Integers) -> int:
        """So many that there are at most `_pieces_wanted` more pieces than tiles."""
        an_even_share = -(-int(keys.sum()) // self._pieces_wanted)
        for_the_longest = -(-int(keys.max()) // _MOST_PIECES_OF_A_TILE)
        least = max(an_even_share, for_the_longest, _LEAST_KEYS_IN_A_PIECE)
        return round_up(least, _KEY_ALIGNMENT)


def _ceil_div(numbers: Integers, divisor: int) -> Integers:
    return (numbers + (divisor - 1)) // divisor
