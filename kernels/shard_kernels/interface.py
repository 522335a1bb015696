"""What a back end provides: it binds descriptions of operations, with their weights, to callables.

Activations are [tokens, features], the tokens of all sequences in a step one after another. A result may live
in a buffer that the next operation of the same kind overwrites.
"""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Protocol

import torch
from torch import Tensor


@dataclass(frozen=True)
class BackendSettings:
    device: torch.device
    dtype: torch.dtype  # of arithmetic and of the cache
    weight_dtype: torch.dtype
    page_size: int
    cpu_isa: str = "baseline"
    triton: bool = False  # whether its fused kernels may be used
    progress_address: int = 0  # of a 64-bit counter that long native calls advance


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor | None  # present if and only if centred
    eps: float
    centered: bool  # layer norm, not RMS norm


@dataclass(frozen=True)
class Linear:
    """Up to three [out, in] matrices whose outputs stand side by side; if gated, activation(first) * second."""

    weights: Sequence[Tensor]
    biases: Sequence[Tensor] = ()
    activation: str | None = None
    gated: bool = False
    scales: Sequence[Tensor] = ()  # for int8 weights: fp32, one per row


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int = 0
    softcap: float = 0.0
    rotary: Tensor | None = None  # fp32 [position, cosines then sines], for the halves of a head's start
    query_norm: Norm | None = None
    key_norm: Norm | None = None


class Span(Protocol):
    """Consecutive tokens of one sequence, and the cache pages of that sequence up to the last of them."""

    @property
    def start(self) -> int: ...
    @property
    def length(self) -> int: ...
    @property
    def pages(self) -> Sequence[int]: ...


NormOp = Callable[[Tensor, Tensor | None], Tensor]
"""(x, delta): adds delta to x in place, and returns the norm of x."""

LinearOp = Callable[[Tensor], Tensor]


class AttentionOp(ABC):
    """One layer's attention, with its cache."""

    @abstractmethod
    def allocate(self, pages: int) -> None:
        """Replaces the cache with an empty one."""

    @abstractmethod
    def __call__(self, qkv: Tensor, step: Any) -> Tensor:
        """Caches the step's keys and values, and attends. May overwrite `qkv`."""


class Backend(ABC):
    replayable = False  # whether a step has `refill`, so that a CUDA graph can replay it with other spans

    def __init__(self, settings: BackendSettings) -> None:
        self.settings = settings

    @abstractmethod
    def place(self, weight: Tensor) -> Tensor:
        """A matrix from a checkpoint, on the device and in the type that `linear` wants."""

    @abstractmethod
    def norm(self, spec: Norm) -> NormOp: ...

    @abstractmethod
    def linear(self, spec: Linear) -> LinearOp: ...

    @abstractmethod
    def attention(self, spec: Attention) -> AttentionOp: ...

    @abstractmethod
    def begin(self, spans: Sequence[Span], max_keys: int = 0) -> Any:
        """Works out, once for all layers, what attention needs to know about a step. `max_keys` is for replays."""


def lazy_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros that, on the CPU, take memory only once they are written."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    memory = mmap.mmap(-1, prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=dtype).view(*shape)


def upload(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Unlike torch.tensor(..., device=...), this does not make the host wait for the device."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)
