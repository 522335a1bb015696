"""What a back end is told in order to choose a token for each row of logits. `definition.py` says what it means."""

from dataclasses import dataclass

import numpy
from numpy.typing import NDArray
from torch import Tensor

NO_TOKEN = -1
"""For a row that has a NaN or an infinitely likely token, or in which every token is ruled out."""

NO_ROW = -1

# SampledRow in cpu/src/sampling.h mirrors this, field for field.
ROW = numpy.dtype(
    [
        ("temperature", numpy.float32),  # 0 takes the likeliest token
        ("top_p", numpy.float32),
        ("min_p", numpy.float32),
        ("repetition_penalty", numpy.float32),
        ("presence_penalty", numpy.float32),
        ("frequency_penalty", numpy.float32),
        ("top_k", numpy.int32),  # 0 is all
        ("counts_row", numpy.int32),  # or NO_ROW, for no penalties
        ("mask_row", numpy.int32),  # or NO_ROW
        ("noise_offset", numpy.uint32),  # these two decide the row's random numbers
        ("noise_salt", numpy.uint32),
    ]
)

# The odd factors of the hash that makes a token's random number.
NOISE_FACTORS = (0x9E3779B1, 0x7FEB352D, 0x846CA68B)
LARGEST_UNIFORM = 1 - 2**-24


@dataclass(frozen=True, slots=True)
class Biases:
    """What is added to single logits. Those of one row stand together, and the rows in order."""

    indices: NDArray[numpy.int64]  # into the flattened logits
    values: NDArray[numpy.float32]


@dataclass(frozen=True, slots=True)
class SamplingRequest:
    """All but the counts is on the host."""

    rows: NDArray[numpy.void]  # a ROW for each row of logits
    # int16 [any, vocabulary]: twice the times that a token was generated, and 1 more if it is in the prompt.
    counts: Tensor | None = None
    masks: NDArray[numpy.uint8] | None = None  # [any, bytes]: bit n % 8 of byte n // 8 is set if token n is allowed
    biases: Biases | None = None

    @property
    def words(self) -> NDArray[numpy.int32]:
        """The rows as [row, field], with the bits of every field unchanged."""
        return self.rows.view(numpy.int32).reshape(len(self.rows), -1)


def column_of(field: str) -> int:
    """In `SamplingRequest.words`."""
    assert ROW.names is not None
    return ROW.names.index(field)
