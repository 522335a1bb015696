"""Reads one rank's part of each parameter, one at a time, as the decoder asks for it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shard.architecture.catalog import Catalog
from shard.architecture.sharding import RankShare
from shard.architecture.tensors import tensor_slices
from shard.checkpoint.stored import ITEM_SIZES
from shard.models.mapped_files import WeightFiles
from shard_kernels.interface import Backend, Linear
from shard_kernels.quantize import quantize


class Loader:
    def __init__(self, catalog: Catalog, share: RankShare, files: WeightFiles, backend: Backend, *, int8: bool) -> None:
        self._tensors, self._files, self._backend = catalog.tensors, files, backend
        self._int8 = int8
        self._cuts = tensor_slices(catalog.spec, share)
        self.total_bytes = sum(
            cut.elements * ITEM_SIZES[catalog.tensors[cut.tensor].dtype] for cut in self._cuts.values()
        )

    def linear(self, keys: Sequence[str], loaded: Tensor | None = None) -> Linear:
        """The matrices and biases of these modules. `loaded` is the one matrix, if it has been read already."""
        weights, scales = [], []
        for key in keys:
            weight = self[f"{key}.weight"] if loaded is None else loaded
            if self._int8:
                weight, scale = quantize(weight)
                scales.append(scale)
                stored = self._tensors[self._cuts[f"{key}.weight"].tensor]
                self._files.release(stored, self._files.view(stored))
            weights.append(weight)
        return Linear(weights, [self[f"{key}.bias"] for key in keys if f"{key}.bias" in self._cuts], scales=scales)

    def __getitem__(self, key: str) -> Tensor:
        """A matrix as the back end wants it, which on the CPU is the mapped file itself; a vector as stored."""
        cut = self._cuts[key]
        stored = self._tensors[cut.tensor]
        whole = self._files.view(stored)
        if cut.columns is not None:
            whole = (whole.T if cut.transposed else whole)[:, cut.columns.start : cut.columns.stop]
        parts = [whole[rows.start : rows.stop] for rows in cut.rows]
        for part in parts:
            self._files.read_in(stored, part)
        joined = torch.cat(parts) if len(parts) > 1 else parts[0]
        if cut.columns is None:
            return joined
        placed = self._backend.place(joined)
        if placed is not parts[0]:
            self._files.release(stored, whole)
        return placed
