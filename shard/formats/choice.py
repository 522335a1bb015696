"""Decides which format a model's matrices have. Embeddings, adapters and vision towers are always float."""

from collections.abc import Mapping
from typing import Any

from shard.checkpoint.errors import CheckpointError
from shard.formats.base import WeightFormat
from shard.formats.floats import FloatFormat, RoundedToInt8

FLOATS = FloatFormat()
_BY_QUANTIZE: dict[str, WeightFormat] = {"int8": RoundedToInt8()}


def read_stored_format(config: Mapping[str, Any]) -> WeightFormat:
    """The format of a checkpoint's files, by its config.json. Raises if there is no `WeightFormat` for it."""
    quantization = config.get("quantization_config")
    if not quantization:
        return FLOATS
    method = quantization.get("quant_method", "some method") if isinstance(quantization, dict) else quantization
    raise CheckpointError(
        f"this checkpoint is quantised with {method}, which is not supported; serve the original weights"
    )


def choose_format(stored: WeightFormat, quantize: str) -> WeightFormat:
    """The format to load with: the checkpoint's own, unless `model.quantize` asks to round it."""
    return stored if quantize == "none" else _BY_QUANTIZE[quantize]
