"""Reads one rank's parameters, by their names in the parameter table, and returns each in its final form.

It reads one at a time, as the model asks, so that the host never holds more than one on its way to a GPU.
"""

import torch
from torch import Tensor

from shard.architecture.catalog import Catalog
from shard.architecture.sharding import RankShare
from shard.architecture.tensors import parameter_table, stored_slices
from shard.checkpoint.stored import ITEM_SIZES
from shard.formats.base import WeightFormat
from shard.formats.slices import MatrixSlice, TensorSlice
from shard.models.converters import convert
from shard.models.mapped_files import WeightFiles
from shard_kernels.interface import Backend
from shard_kernels.weights import Weight


class Loader:
    def __init__(
        self, catalog: Catalog, share: RankShare, weight_format: WeightFormat, files: WeightFiles, backend: Backend
    ) -> None:
        self._stored = catalog.tensors
        self._format = weight_format
        self._files = files
        self._backend = backend
        table = parameter_table(catalog.spec, share)
        self._tensors = {key: entry for key, entry in table.items() if isinstance(entry, TensorSlice)}
        self._matrices = {key: entry for key, entry in table.items() if isinstance(entry, MatrixSlice)}
        self.total_bytes = sum(
            each.elements * ITEM_SIZES[self._stored[each.tensor].dtype] for each in stored_slices(table, weight_format)
        )

    def tensor(self, key: str) -> Tensor:
        """A parameter that is a float tensor in every format."""
        return self._read(self._tensors[key])

    def matrix(self, key: str) -> Weight:
        slices = self._format.stored_tensors(self._matrices[key])
        weight = convert(self._format, {name: self._read(each) for name, each in slices.items()})
        for each in slices.values():
            self._evict_if_converted(each)
        return weight

    def bias(self, key: str) -> Tensor | None:
        """The bias of the matrix of this name, if it has one."""
        bias = self._matrices[key].bias
        return self._read(bias) if bias else None

    def tied_head(self, embedding: Tensor) -> Weight:
        """Made of the embedding that has been read already, so that the two share memory if the format allows."""
        weight = convert(self._format, {"weight": embedding})
        self._evict_if_converted(self._tensors["embedding"])
        return weight

    def _read(self, wanted: TensorSlice) -> Tensor:
        """A matrix comes as the back end wants it, on the CPU in place in its file. Other tensors come as stored."""
        stored = self._stored[wanted.tensor]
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

    def _evict_if_converted(self, source: TensorSlice) -> None:
        if not self._format.loads_in_place:
            stored = self._stored[source.tensor]
            self._files.evict(stored, self._files.view(stored))
