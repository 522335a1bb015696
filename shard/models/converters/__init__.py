"""A converter for each weight format. It decodes some rows of the stored tensors, and the loader packs them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from shard.formats.base import PackedFormat
from shard.formats.floats import FloatFormat
from shard.models.converters.floats import read_floats
from shard.models.converters.slab import Slab
from shard_kernels.packed.packing import Quantised

# Each takes its format and a slab, and gives the slab's rows and columns: these as floats, and the others as codes.
FLOAT_CONVERTERS: dict[type[FloatFormat], Callable[[Any, Slab], Tensor]] = {
    FloatFormat: read_floats,
}
PACKED_CONVERTERS: dict[type[PackedFormat], Callable[[Any, Slab], Quantised]] = {}
