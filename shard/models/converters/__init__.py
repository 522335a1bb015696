"""A converter for each weight format. It decodes some rows of the stored tensors, and the loader packs them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from shard.formats.awq import AwqFormat
from shard.formats.base import PackedFormat
from shard.formats.floats import FloatFormat
from shard.formats.fp4 import Fp4Format
from shard.formats.gguf import GgufBlocks, PairedFloats
from shard.formats.gptq import GptqFormat
from shard.formats.scaled import ScaledFormat
from shard.models.converters.awq import convert_awq
from shard.models.converters.floats import read_floats
from shard.models.converters.fp4 import convert_fp4
from shard.models.converters.gguf import read_gguf_blocks, read_paired_floats
from shard.models.converters.gptq import convert_gptq
from shard.models.converters.scaled import convert_scaled
from shard.models.converters.slab import Slab
from shard_kernels.packed.packing import Quantised

# Each takes its format and a slab, and gives the slab's rows and columns: these as floats, and the others as codes.
FLOAT_CONVERTERS: dict[type[FloatFormat], Callable[[Any, Slab], Tensor]] = {
    FloatFormat: read_floats,
    PairedFloats: read_paired_floats,
}
PACKED_CONVERTERS: dict[type[PackedFormat], Callable[[Any, Slab], Quantised]] = {
    AwqFormat: convert_awq,
    Fp4Format: convert_fp4,
    GgufBlocks: read_gguf_blocks,
    GptqFormat: convert_gptq,
    ScaledFormat: convert_scaled,
}
