"""Turns the stored tensors of a matrix into the form that the kernels read, for each weight format."""

from collections.abc import Mapping

from torch import Tensor

from shard.formats.base import WeightFormat
from shard.formats.floats import FloatFormat
from shard_kernels.weights import FORMS, Weight


def convert(weight_format: WeightFormat, stored: Mapping[str, Tensor]) -> Weight:
    """`stored` has this rank's slices, by the names that the format's `stored_tensors` gave them."""
    match weight_format:
        case FloatFormat():
            return FORMS[weight_format.form].from_floats(stored["weight"])
    raise TypeError(f"{type(weight_format).__name__} has no converter")
