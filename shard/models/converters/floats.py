"""The converter of plain floats."""

from torch import Tensor

from shard.formats.floats import FloatFormat
from shard.models.converters.slab import Slab


def read_floats(_: FloatFormat, slab: Slab) -> Tensor:
    if slab.matrix.transposed:
        return slab.crop("weight", slab.columns, slab.rows).T
    return slab.crop("weight", slab.rows, slab.columns)
