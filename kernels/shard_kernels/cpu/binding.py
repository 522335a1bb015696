"""What the operations of one back end share: the library, its threads, and the memory that it has pointers to."""

from ctypes import Structure, addressof, c_uint64

import torch
from torch import Tensor

from shard_kernels.cpu import native
from shard_kernels.interface import BackendSettings, Norm


class OutputBuffer:
    """A result that all layers share, since allocating one costs as much as a small kernel."""

    def __init__(self, width: int, dtype: torch.dtype) -> None:
        self._width = width
        self._dtype = dtype
        self.resize(0)

    def resize(self, rows: int) -> None:
        self.rows = rows
        self.tensor = torch.empty(rows, self._width, dtype=self._dtype)
        self.address = self.tensor.data_ptr()


class Binding:
    """An address that it gives is valid while it lives. So each operation must refer to it, or to its back end."""

    def __init__(self, settings: BackendSettings) -> None:
        self.settings = settings
        self.library = native.load(settings.cpu_isa)
        self._kept_alive: list[object] = []
        self._buffers: dict[tuple[str, int], OutputBuffer] = {}
        self._unwatched_progress = c_uint64()
        progress = settings.progress_address or addressof(self._unwatched_progress)
        self.thread_pool = self.keep_structure(native.ThreadPool(torch.get_num_threads(), progress))

    def buffer(self, kind: str, width: int, dtype: torch.dtype = torch.float32) -> OutputBuffer:
        """Operations of one kind share a buffer, so one's result must never be the input of another."""
        if (kind, width) not in self._buffers:
            self._buffers[kind, width] = OutputBuffer(width, dtype)
        return self._buffers[kind, width]

    def keep(self, owner: object) -> None:
        self._kept_alive.append(owner)

    def keep_structure(self, structure: Structure) -> int:
        self.keep(structure)
        return addressof(structure)

    def keep_tensor(self, tensor: Tensor) -> int:
        contiguous = tensor.contiguous()
        self.keep(contiguous)
        return contiguous.data_ptr()

    def keep_floats(self, tensor: Tensor | None) -> int | None:
        """The address of a small tensor as float32."""
        return None if tensor is None else self.keep_tensor(tensor.float())

    def keep_norm(self, spec: Norm | None) -> int | None:
        if spec is None:
            return None
        norm = native.Norm(
            thread_pool=self.thread_pool,
            weight=self.keep_floats(spec.weight),
            bias=self.keep_floats(spec.bias),
            width=len(spec.weight),
            centered=spec.centered,
            eps=spec.eps,
        )
        return self.keep_structure(norm)
