"""What a back end provides: it binds descriptions of operations, with their weights, to callables.

Activations are [tokens, features], the tokens of all sequences in a step one after another. A result may live
in a buffer that the next operation of the same kind overwrites.
"""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

from shard_kernels.page_table import Spans
from shard_kernels.sampling.request import SamplingRequest
from shard_kernels.weights import FloatWeight, Weight


@dataclass(frozen=True)
class BackendSettings:
    device: torch.device
    dtype: torch.dtype  # of arithmetic and of the cache
    weight_dtype: torch.dtype  # of float weights
    page_size: int  # tokens in a page of the cache
    cpu_isa: str = "baseline"
    triton: bool = False  # whether its fused kernels may be used
    narrow_products: bool = False  # whether a matrix product may round its input and result to the type of the weights
    rounds_activations: bool = False  # whether the cpu back end may round them for its dot-product instructions
    progress_address: int = 0  # of a 64-bit counter that long native calls advance

    @property
    def coarsest_dtype(self) -> torch.dtype:
        """To which results are rounded on their way, apart from what `rounds_activations` allows."""
        return self.weight_dtype if self.narrow_products else self.dtype


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor | None  # present if and only if it is centred
    eps: float
    centered: bool  # layer norm; otherwise RMS norm


@dataclass(frozen=True)
class Linear:
    """Up to three matrices of any forms, whose outputs stand side by side.

    If it is gated there are two, and the result is activation(first) * second.
    """

    weights: Sequence[Weight]
    biases: Sequence[Tensor] = ()  # one for each matrix, or none
    activation: str | None = None
    gated: bool = False


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int = 0  # how many of the latest tokens a query sees; 0 is all
    softcap: float = 0.0  # of the scores; 0 is none
    # float32 [position, cosines then sines]. So many of a head's first dimensions are rotated, one half with the other.
    rotary: Tensor | None = None
    query_norm: Norm | None = None  # both or neither
    key_norm: Norm | None = None

    @property
    def qkv_width(self) -> int:
        """The width of its input, in which a token's queries, keys and values stand side by side."""
        return (self.heads + 2 * self.kv_heads) * self.head_dim


NormOp = Callable[[Tensor, Tensor | None], Tensor]
"""(x, delta): adds delta to x in place, and returns the norm of x."""

LinearOp = Callable[[Tensor], Tensor]

EmbeddingOp = Callable[[Tensor], Tensor]
"""From int64 indices to those rows of a matrix, as a new tensor in the type of the arithmetic."""


class AttentionOp(ABC):
    """One layer's attention, with its cache."""

    @abstractmethod
    def allocate(self, pages: int) -> None:
        """Replaces the cache with an empty one."""

    @abstractmethod
    def __call__(self, qkv: Tensor, metadata: Any) -> Tensor:
        """Caches the step's keys and values, and attends. It may overwrite `qkv`. `metadata` is from `begin`."""


class Backend(ABC):
    def __init__(self, settings: BackendSettings) -> None:
        self.settings = settings

    @abstractmethod
    def place(self, weight: Tensor) -> Tensor:
        """A two-dimensional tensor of a checkpoint, on the device. Floats get the type that the products want."""

    @abstractmethod
    def norm(self, spec: Norm) -> NormOp: ...

    @abstractmethod
    def linear(self, spec: Linear) -> LinearOp:
        """The product for the form that the weights have."""

    def embedding(self, weight: Weight) -> EmbeddingOp:
        """The weight must be on the device already, so that a tied head can share it."""
        dtype = self.settings.dtype
        if isinstance(weight, FloatWeight):
            return lambda indices: weight.values.index_select(0, indices).to(dtype)
        return lambda indices: weight.decode_rows(indices).to(dtype).contiguous()

    @abstractmethod
    def attention(self, spec: Attention) -> AttentionOp: ...

    @abstractmethod
    def begin(self, spans: Spans) -> Any:
        """Works out a step's attention metadata, once for all layers."""

    @abstractmethod
    def choose_tokens(self, logits: Tensor, request: SamplingRequest) -> Tensor:
        """For each row of contiguous float32 logits, an int64 token or `NO_TOKEN`. It may overwrite the logits."""


def lazy_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros that, on the CPU, take memory only once they are written."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    memory = mmap.mmap(-1, prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=dtype).view(*shape)
