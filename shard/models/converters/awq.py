"""The converter of AWQ."""

import torch
from torch import Tensor

from shard.formats.awq import BITS, AwqFormat
from shard.models.converters.slab import Slab, covering
from shard_kernels.packed.packing import Quantised

_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # that hold the eight outputs of a word


def convert_awq(weight_format: AwqFormat, slab: Slab) -> Quantised:
    scheme = weight_format.scheme
    groups = covering(slab.columns, scheme.group)
    zeros = _unpack_outputs(slab, "zeros", groups).int() - scheme.centre
    scales = slab.crop("scales", groups, slab.rows).T
    return Quantised(scheme, _unpack_outputs(slab, "codes", slab.columns), scales, zeros)


def _unpack_outputs(slab: Slab, name: str, stored_rows: range) -> Tensor:
    """uint8 [the slab's outputs, stored row]. It transposes the words, which are fewer than the codes."""
    word_range = covering(slab.rows, len(_NIBBLES))
    words = slab.crop(name, stored_rows, word_range).T.contiguous()
    nibbles = [(words >> (nibble * BITS)).to(torch.uint8) for nibble in _NIBBLES]
    outputs = torch.stack(nibbles, dim=1).flatten(0, 1) & ((1 << BITS) - 1)
    first = slab.rows.start - word_range.start * len(_NIBBLES)
    return outputs[first : first + len(slab.rows)]
