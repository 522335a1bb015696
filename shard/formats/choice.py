"""Decides which format a model's matrices have. Adapters and vision towers are always float."""

from collections.abc import Mapping
from typing import Any

from shard.checkpoint.errors import CheckpointError


def read_quantization(config: Mapping[str, Any]) -> None:
    """Raises if config.json describes a format for which there is no `WeightFormat`."""
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method", "some method") if isinstance(quantization, dict) else quantization
        raise CheckpointError(f"this checkpoint is quantised with {method}, which is not supported")
