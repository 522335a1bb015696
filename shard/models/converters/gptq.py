"""The converter of GPTQ."""

from torch import Tensor

from shard.checkpoint.errors import CheckpointError
from shard.formats.declared import WORD_BITS
from shard.formats.gptq import GptqFormat
from shard.models.converters.bit_fields import unpack, words_holding
from shard.models.converters.scales import scale_columns, scattered_groups
from shard.models.converters.slab import Slab
from shard_kernels.packed.packing import Quantised


def convert_gptq(weight_format: GptqFormat, slab: Slab) -> Quantised:
    scheme = weight_format.scheme
    words, inputs = words_holding(slab.columns, scheme.bits)
    codes = unpack(slab.crop("codes", words, slab.rows).T, scheme.bits)[:, inputs]
    groups = scale_columns(weight_format, slab)
    zeros = _read_zeros(weight_format, slab, groups)
    if not scheme.has_zeros and zeros.any():
        raise CheckpointError(
            f"config.json calls for symmetric weights, but tensor {slab.matrix.module}.qzeros holds other zero points; "
            "set sym to false in its quantization_config"
        )
    scales = slab.crop("scales", groups, slab.rows).T
    return Quantised(
        scheme, codes, scales, zeros if scheme.has_zeros else None, groups=scattered_groups(weight_format, slab)
    )


def _read_zeros(weight_format: GptqFormat, slab: Slab, groups: range) -> Tensor:
    """[output, group], counted from the middle code."""
    bits = weight_format.bits
    word_range, outputs = words_holding(slab.rows, bits)
    words = slab.crop("zeros", groups, word_range)
    if weight_format.version == 2:
        zeros = unpack(words, bits)
    elif WORD_BITS % bits:
        zeros = (unpack(words, bits) + 1) & ((1 << bits) - 1)
    else:
        # GPTQModel subtracts the ones from a whole word, so a zero point of 0 has borrowed from its neighbour.
        ones = sum(1 << bit for bit in range(0, WORD_BITS, bits))
        zeros = unpack(words + ones, bits)
    return zeros[:, outputs].T.int() - weight_format.scheme.centre
