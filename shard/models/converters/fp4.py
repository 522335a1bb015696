"""The converter of NVFP4 and MXFP4."""

from shard.formats.fp4 import BITS, CODES_IN_A_BYTE, Fp4Format
from shard.models.converters.bit_fields import unpack
from shard.models.converters.scales import read_grid, read_scales
from shard.models.converters.slab import Slab, covering
from shard_kernels.packed.packing import Quantised

_VALUE_OF_A_LEVEL = 0.5  # FP4_LEVELS are twice the values


def convert_fp4(weight_format: Fp4Format, slab: Slab) -> Quantised:
    scheme = weight_format.scheme
    pairs = covering(slab.columns, CODES_IN_A_BYTE)
    stored = slab.tensors["codes"][slab.rows.start : slab.rows.stop].flatten(1)[:, pairs.start : pairs.stop]
    codes = unpack(stored.to(slab.device), BITS)
    scales = read_scales(weight_format.scales, slab, covering(slab.columns, scheme.group))
    if weight_format.global_scale is None:
        return Quantised(scheme, codes, scales * _VALUE_OF_A_LEVEL)
    factors = read_grid(weight_format.global_scale, slab, "global_scale", range(1)).float()
    if weight_format.global_scale_divides:
        factors = 1 / factors
    return Quantised(scheme, codes, scales, row_scales=factors * _VALUE_OF_A_LEVEL)
