"""Makes a rank's part of a matrix from its stored tensors, a slab of rows at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shard.architecture.sharding import shifted
from shard.formats.base import PackedFormat
from shard.formats.floats import FloatFormat, RoundedFormat
from shard.formats.slices import MatrixSlice
from shard.models.converters import FLOAT_CONVERTERS, PACKED_CONVERTERS
from shard.models.converters.slab import Slab
from shard_kernels.packed.packing import Quantised, pack
from shard_kernels.packed.rounding import round_matrix
from shard_kernels.packed.scheme import PANEL, round_up
from shard_kernels.packed.weight import PackedWeight, stack

# So many floats are converted between two signs of progress.
_FLOATS_AT_A_TIME = {"cpu": 1 << 22, "cuda": 1 << 26}


@dataclass(frozen=True)
class Conversion:
    matrix: MatrixSlice
    tensors: Mapping[str, Tensor]  # as in `Slab`
    device: torch.device
    on_progress: Callable[[int], None]  # is told how many of the rank's rows have been read

    def to_floats(self, weight_format: FloatFormat) -> Tensor:
        return torch.cat(list(self._float_slabs(weight_format)))

    def to_packed(self, weight_format: PackedFormat) -> PackedWeight:
        if isinstance(weight_format, RoundedFormat):
            return self._round(weight_format)
        convert = PACKED_CONVERTERS[type(weight_format)]
        decoded = weight_format.decoded_columns(self.matrix)

        def read(rows: range) -> Quantised:
            return _joined([convert(weight_format, slab) for slab in self._slabs(rows, decoded)])

        return pack(read, self.matrix.row_count, shifted(self.matrix.columns, -decoded.start))

    def to_decoded(self, weight_format: PackedFormat) -> Tensor:
        """The quantised weights as float32, which holds them exactly."""
        packed = self.to_packed(weight_format)
        columns = packed.decode_panels(slice(None))[: packed.outputs]
        if packed.order is not None:
            in_order = columns.new_empty(packed.outputs, packed.inputs + 1)
            columns = in_order.index_copy_(1, packed.order.long(), columns)
        return columns[:, : packed.inputs].contiguous()

    def _round(self, weight_format: RoundedFormat) -> PackedWeight:
        slabs = self._float_slabs(weight_format.source)
        whole = stack([round_matrix(floats, weight_format.target, self.device) for floats in slabs])
        assert whole is not None  # the slabs are whole panels of one scheme
        return whole

    def _float_slabs(self, weight_format: FloatFormat) -> Iterator[Tensor]:
        convert = FLOAT_CONVERTERS[type(weight_format)]
        all_rows = range(self.matrix.row_count)
        step = round_up(max(1, _FLOATS_AT_A_TIME[self.device.type] // len(self.matrix.columns)), PANEL)
        for start in all_rows[::step]:
            slabs = self._slabs(all_rows[start : start + step], self.matrix.columns)
            parts = [convert(weight_format, slab) for slab in slabs]
            yield torch.cat(parts) if len(parts) > 1 else parts[0]

    def _slabs(self, rows: range, columns: range) -> Iterator[Slab]:
        """`rows` counts among the rank's own, which may lie in several places of a fused module."""
        rows_before = 0
        for own in self.matrix.rows:
            if stored_rows := own[max(0, rows.start - rows_before) : max(0, rows.stop - rows_before)]:
                yield Slab(self.matrix, self.tensors, stored_rows, columns, self.device)
            rows_before += len(own)
        self.on_progress(rows.stop)


def _joined(parts: Sequence[Quantised]) -> Quantised:
    first = parts[0]
    if len(parts) == 1:
        return first
    by_output = [name for name, value in vars(first).items() if isinstance(value, Tensor) and name != "groups"]
    joined = {name: torch.cat([getattr(part, name) for part in parts]) for name in by_output}
    return replace(first, **joined)  # type: ignore[arg-type]
