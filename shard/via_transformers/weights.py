"""The state dict that transformers loads from. Each tensor is read, and decoded, only when transformers takes it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from shard.formats.slices import MatrixSlice
from shard.models.conversion import Conversion
from shard.models.mapped_files import WeightFiles
from shard.via_transformers.layouts import Layouts, Source
from shard.via_transformers.saved_names import separate_experts
from shard_kernels.interface import BackendSettings
from shard_proto.progress import Progress

# A tensor that is shorter along a side is a filter or a table of coefficients, which no product reads.
_LEAST_SIDE_OF_A_MATRIX = 17


@dataclass(frozen=True)
class _Deferred:
    """transformers takes it for a tensor in a file: it slices it, and then asks for a device and a type."""

    read: Callable[[torch.dtype], Tensor]

    def __getitem__(self, _: Any) -> Self:
        return self

    def to(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self.read(dtype).to(device)


class Weights:
    """The model is built in the type of its arithmetic, and only its matrices have the type of the weights."""

    def __init__(
        self, sources: Mapping[str, Source], files: WeightFiles, settings: BackendSettings, progress: Progress
    ) -> None:
        self._sources = sources
        self._files = files
        self._settings = settings
        self._progress = progress

    @property
    def stored_bytes(self) -> int:
        return sum(stored.size for source in self._sources.values() for stored in source.parts.values())

    def state_dict(self, layouts: Layouts) -> dict[str, Any]:
        state = {name: _Deferred(partial(self._read, name)) for name in self._sources}
        for stack, shape in layouts.shapes[0].items():
            experts = separate_experts(stack, shape[0]) if len(shape) == 3 else []
            if experts and experts[0][0] in state:
                state[stack] = _Deferred(partial(self._stack, experts))
                for matrices in experts:
                    for name in matrices:
                        del state[name]
        return state

    def _stack(self, experts: list[list[str]], dtype: torch.dtype) -> Tensor:
        return torch.stack([torch.cat([self._read(name, dtype) for name in matrices]).T for matrices in experts])

    def _read(self, name: str, dtype: torch.dtype) -> Tensor:
        """A float tensor that has the right type stays in its mapped file."""
        source = self._sources[name]
        views = {key: self._files.view(stored) for key, stored in source.parts.items()}
        for key, view in views.items():
            self._files.read_in(source.parts[key], view)

        if source.weight_format:
            matrix = MatrixSlice.whole(name.removesuffix(".weight"), *source.shape)
            conversion = Conversion(matrix, views, self._settings.device, lambda _: self._progress.advance())
            tensor = conversion.to_decoded(source.weight_format)
        else:
            tensor = views["weight"]
        if self._stays_narrow(name, tensor):
            dtype = self._settings.weight_dtype
        tensor = tensor.to(self._settings.device, dtype)

        if tensor is not views.get("weight"):
            for key, view in views.items():
                self._files.evict(source.parts[key], view)
        return tensor

    def _stays_narrow(self, name: str, tensor: Tensor) -> bool:
        settings = self._settings
        if settings.weight_dtype == settings.dtype or not tensor.is_floating_point():
            return False
        if tensor.is_cpu and tensor.dtype == settings.dtype:  # such as a router, which was saved wider on purpose
            return False
        is_a_matrix_or_a_stack = tensor.ndim == 3 or (tensor.ndim == 2 and name.endswith("weight"))
        return is_a_matrix_or_a_stack and min(tensor.shape[-2:]) >= _LEAST_SIDE_OF_A_MATRIX
