"""Decides which format a model's matrices have."""

from shard.formats.base import WeightFormat
from shard.formats.floats import FloatFormat, RoundedToInt8

_BY_QUANTIZE: dict[str, WeightFormat] = {"none": FloatFormat(), "int8": RoundedToInt8()}


def choose_format(quantize: str = "none") -> WeightFormat:
    """For the decoder's linear layers, from `model.quantize`. Embeddings, adapters and vision towers stay float."""
    return _BY_QUANTIZE[quantize]
