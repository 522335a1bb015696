"""Turns the stored tensors of a matrix into the form that the kernels read, for each weight format."""

from collections.abc import Mapping

from torch import Tensor

from shard.formats.base import WeightFormat
from shard.formats.floats import FloatFormat
from shard_kernels.packed.rounding import round_matrix
from shard_kernels.packed.scheme import INT8
from shard_kernels.weights import FloatWeight, Weight


def convert(weight_format: WeightFormat, stored: Mapping[str, Tensor]) -> Weight:
    """`stored` has this rank's slices, by the names that the format's `stored_tensors` gave them."""
    match weight_format:
        case FloatFormat():
            floats = stored["weight"]
            return FloatWeight(floats) if weight_format.form == "float" else round_matrix(floats, INT8, floats.device)
    raise TypeError(f"{type(weight_format).__name__} has no converter")
