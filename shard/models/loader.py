"""Reads one rank's part of each parameter, one at a time, as the decoder asks for it."""

import torch
from torch import Tensor

from shard.checkpoint.catalog import Catalog
from shard.checkpoint.layout import cuts
from shard.checkpoint.split import Share
from shard.checkpoint.stored import ITEM_SIZES
from shard.models.files import WeightFiles
from shard_kernels.interface import Backend


class Loader:
    def __init__(self, catalog: Catalog, share: Share, files: WeightFiles, backend: Backend) -> None:
        self._tensors, self._files, self._backend = catalog.tensors, files, backend
        self._cuts = cuts(catalog.spec, share)
        self.total_bytes = sum(
            cut.elements * ITEM_SIZES[catalog.tensors[cut.tensor].dtype] for cut in self._cuts.values()
        )

    def __contains__(self, key: str) -> bool:
        return key in self._cuts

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
