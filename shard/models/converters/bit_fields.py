"""Takes codes out of the words that hold them, one after another from the lowest bit on."""

import torch
from torch import Tensor
from torch.nn import functional

from shard.formats.declared import WORD_BITS
from shard.models.converters.slab import covering

_BYTE_BITS = 8


def words_holding(codes: range, bits: int) -> tuple[range, slice]:
    """The words to unpack for these codes, and where the codes then are. Any 32 codes fill whole words."""
    runs = covering(codes, WORD_BITS)
    first = codes.start - runs.start * WORD_BITS
    return range(runs.start * bits, runs.stop * bits), slice(first, first + len(codes))


def unpack(words: Tensor, bits: int) -> Tensor:
    """From [row, word] of any integer type to uint8 [row, code]."""
    stream = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    if bits == _BYTE_BITS:
        return stream
    mask = (1 << bits) - 1
    # So many bytes hold a whole number of codes.
    period = bits if _BYTE_BITS % bits else 1
    if missing := -stream.shape[1] % period:
        stream = functional.pad(stream, (0, missing))
    periods = stream.view(len(stream), -1, period)
    codes = []
    for first_bit in range(0, period * _BYTE_BITS, bits):
        byte, shift = divmod(first_bit, _BYTE_BITS)
        code = periods[..., byte] >> shift
        if shift + bits > _BYTE_BITS:
            code |= periods[..., byte + 1] << (_BYTE_BITS - shift)
        codes.append(code & mask)
    return torch.stack(codes, dim=2).flatten(1)
