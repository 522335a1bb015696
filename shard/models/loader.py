"""Reads one rank's parameters, by their names in the parameter table, and returns each in its final form.

It reads one at a time, as the model asks, so that the host never holds more than one on its way to a GPU.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from shard.architecture.catalog import Catalog
from shard.architecture.sharding import RankShare
from shard.architecture.tensors import parameter_table
from shard.checkpoint.stored import ITEM_SIZES
from shard.formats.base import PackedFormat
from shard.formats.floats import FLOATS, FloatFormat
from shard.formats.slices import MatrixSlice, TensorSlice
from shard.models.conversion import Conversion
from shard.models.converters.gguf import unpaired
from shard.models.mapped_files import WeightFiles
from shard.models.repack_store import RepackStore
from shard_kernels.interface import Backend
from shard_kernels.packed.weight import PackedWeight
from shard_kernels.weights import FloatWeight, Weight
from shard_proto.progress import Progress


class Loader:
    def __init__(
        self,
        catalog: Catalog,
        share: RankShare,
        files: WeightFiles,
        backend: Backend,
        store: RepackStore,
        progress: Progress,
    ) -> None:
        self._catalog = catalog
        self._files = files
        self._backend = backend
        self._store = store
        self._progress = progress
        table = parameter_table(catalog.spec, share)
        self._tensors = {key: entry for key, entry in table.items() if isinstance(entry, TensorSlice)}
        self._matrices = {key: entry for key, entry in table.items() if isinstance(entry, MatrixSlice)}

    @property
    def total_bytes(self) -> int:
        """By how much progress advances while everything is loaded."""
        biases = [matrix.bias for matrix in self._matrices.values() if matrix.bias]
        slices = [*self._tensors.values(), *biases]
        of_tensors = sum(each.elements * ITEM_SIZES[self._catalog.tensors[each.tensor].dtype] for each in slices)
        return of_tensors + sum(map(self._stored_bytes, self._matrices.values()))

    def tensor(self, key: str) -> Tensor:
        """A parameter that is a float tensor in every format."""
        return self._read(self._tensors[key])

    def slice_of(self, key: str) -> MatrixSlice:
        return self._matrices[key]

    def matrix(self, key: str) -> Weight:
        """It is on the back end's device."""
        matrix = self._matrices[key]
        weight_format = self._catalog.format_of(matrix)
        if weight_format == FLOATS:
            name, shape, _ = FLOATS.stored_tensors(matrix)["weight"]
            return FloatWeight(self._read(TensorSlice(name, shape, matrix.rows, matrix.columns, matrix.transposed)))
        if isinstance(weight_format, PackedFormat) and matrix.as_floats:
            with self._converting(matrix) as conversion:
                return FloatWeight(conversion.to_decoded(weight_format))
        if isinstance(weight_format, PackedFormat):
            return self._packed(key, weight_format)
        assert isinstance(weight_format, FloatFormat)
        with self._converting(matrix) as conversion:
            return FloatWeight(self._backend.place(conversion.to_floats(weight_format)))

    def floats(self, key: str) -> Tensor:
        """A matrix that is `as_floats`."""
        weight = self.matrix(key)
        assert isinstance(weight, FloatWeight)
        return weight.values

    def bias(self, key: str) -> Tensor | None:
        """The bias of the matrix of this name, if it has one."""
        matrix = self._matrices[key]
        if matrix.bias is None:
            return None
        return unpaired(self._read(matrix.bias), self._catalog.format_of(matrix).paired_rows)

    def _packed(self, key: str, weight_format: PackedFormat) -> PackedWeight:
        matrix = self._matrices[key]

        def make() -> PackedWeight:
            with self._converting(matrix) as conversion:
                return conversion.to_packed(weight_format)

        done_afterwards = self._progress.done + self._stored_bytes(matrix)
        weight = self._store.fetch(key, make)
        self._progress.advance(done_afterwards - self._progress.done)  # all of it, if the store had the matrix
        return weight.to(self._backend.settings.device)

    @contextmanager
    def _converting(self, matrix: MatrixSlice) -> Iterator[Conversion]:
        """Has the module's tensors in memory for as long as they are being converted."""
        expected = self._catalog.format_of(matrix).stored_tensors(matrix)
        stored = {name: self._catalog.tensors[each.name] for name, each in expected.items()}
        views = {name: self._files.view(each) for name, each in stored.items()}
        for name, view in views.items():
            self._files.read_in(stored[name], view, counts=False)

        done_before = self._progress.done
        stored_bytes = self._stored_bytes(matrix)

        def on_progress(rows: int) -> None:
            done = done_before + stored_bytes * rows // matrix.row_count
            self._progress.advance(max(0, done - self._progress.done))

        yield Conversion(matrix, views, self._backend.settings.device, on_progress)
        for name, view in views.items():
            self._files.evict(stored[name], view)

    def _stored_bytes(self, matrix: MatrixSlice) -> int:
        """This rank's part of the module's bytes in the files."""
        expected = self._catalog.format_of(matrix).stored_tensors(matrix).values()
        whole = sum(self._catalog.tensors[each.name].size for each in expected)
        return whole * matrix.row_count * len(matrix.columns) // (matrix.outputs * matrix.inputs)

    def _read(self, wanted: TensorSlice) -> Tensor:
        """A matrix comes as the back end wants it, on the CPU in place in its file. Other tensors come as stored."""
        stored = self._catalog.tensors[wanted.tensor]
        view = self._files.view(stored)
        if wanted.transposed:
            view = view.T
        if wanted.columns is not None:
            view = view[:, wanted.columns.start : wanted.columns.stop]
        parts = [view[rows.start : rows.stop] for rows in wanted.rows]
        for part in parts:
            self._files.read_in(stored, part)
        joined = torch.cat(parts) if len(parts) > 1 else parts[0]
        if wanted.columns is None:
            return joined

        placed = self._backend.place(joined)
        is_a_copy = placed is not parts[0]
        if is_a_copy:
            self._files.evict(stored, view)
        return placed
