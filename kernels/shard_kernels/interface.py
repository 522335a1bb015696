"""What a back end provides: it binds descriptions of operations, with their weights, to callables.

Activations are [tokens, features], the tokens of all sequences in a step one after another. A result may live
in a buffer that the next operation of the same kind overwrites.
"""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shard_kernels.experts.definition import Choices, Expert, Experts, Router
from shard_kernels.packed.weight import PackedWeight
from shard_kernels.page_table import Integers, Spans
from shard_kernels.sampling.request import SamplingRequest
from shard_kernels.weights import FloatWeight, Weight

ADAPTER_SLOTS = 64  # they are numbered from 1
NO_ADAPTER = 0  # in place of a slot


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

    @property
    def adapter_dtype(self) -> torch.dtype:
        """Of an adapter's weights. PEFT saves them in float32, which takes twice as long to read."""
        return torch.bfloat16 if self.rounds_activations else self.dtype


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor | None  # present if and only if it is centred
    eps: float
    centered: bool  # layer norm; otherwise RMS norm


@dataclass(frozen=True)
class Linear:
    """Up to three matrices of any forms, whose outputs stand side by side.

    If it is gated there are two, and the result is activation(first) * second. The activation "clamped_swiglu" is
    always gated, and works on both.
    """

    weights: Sequence[Weight]
    biases: Sequence[Tensor] = ()  # one for each matrix, or none
    activation: str | None = None
    gated: bool = False


def layers_of_expert(expert: Expert, activation: str) -> tuple[Linear, Linear]:
    """The way up, which is gated, and the way down."""
    up_biases = [bias for bias in (expert.gate_bias, expert.up_bias) if bias is not None]
    down_biases = [] if expert.down_bias is None else [expert.down_bias]
    return Linear([expert.gate, expert.up], up_biases, activation, gated=True), Linear([expert.down], down_biases)


class LowRank(NamedTuple):
    """A LoRA term, which adds B(A(x)) to a matrix's product."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]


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
    # For each rotated pair, which of a row's three `Spans.rotary_positions` turns it. By default its position does.
    rotary_axes: tuple[int, ...] = ()
    # RMS norms of each head, with one eps, before any rotation. Where there are keys, the first two come together.
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    sinks: Tensor | None = None  # [head]: one more score in the softmax, which has no value and is not scaled
    sees_ahead: bool = False  # whether a row sees up to its entry in `Spans.last_keys`; its window stays where it is
    latent_dim: int = 0  # if set, there are no values, and so many of a key's last dimensions serve as its value
    queries_only: bool = False  # for `AttentionOp.share`

    @property
    def value_dim(self) -> int:
        """Of a head's result."""
        return self.latent_dim or self.head_dim

    @property
    def input_heads(self) -> tuple[int, int, int]:
        """How many queries, keys and values of a token stand side by side in its input."""
        keys = 0 if self.queries_only else self.kv_heads
        return self.heads, keys, 0 if self.latent_dim else keys

    @property
    def qkv_width(self) -> int:
        return sum(self.input_heads) * self.head_dim


@dataclass(frozen=True)
class DeltaNet:
    """Gated DeltaNet, from its input projections to its output projection. recurrent/definition.py defines it."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    convolution: Tensor  # [channel, tap], the newest input's tap last
    decay_rates: Tensor  # [value head], positive
    step_biases: Tensor  # [value head]
    norm: Norm  # of each value head's result

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """A token's queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_width

    @property
    def memory_elements(self) -> int:
        return self.value_width * self.key_dim

    @property
    def state_elements(self) -> int:
        """The memory, and the inputs that the convolution still needs."""
        return self.memory_elements + (self.convolution.shape[1] - 1) * self.channels


NormOp = Callable[[Tensor, Tensor | None], Tensor]
"""(x, delta): adds delta to x in place, and returns the norm of x."""

LinearOp = Callable[[Tensor], Tensor]

EmbeddingOp = Callable[[Tensor], Tensor]
"""From int64 indices to those rows of a matrix, as a new tensor in the type of the arithmetic."""

RouterOp = Callable[[Tensor], Choices]

ExpertsOp = Callable[[Tensor, Choices], Tensor]
"""For each row, the weighted sum of its chosen experts' results. It reads no other expert's weights."""


class AdaptableLinear(ABC):
    """A linear layer that holds the terms of adapters, each in a slot."""

    plain: LinearOp  # for a step without adapters, as `Backend.linear` gives it

    @abstractmethod
    def attach(self, slot: int, terms: Sequence[LowRank | None]) -> None:
        """Fills an empty slot. It takes a term or None for each matrix, on the host and in the `adapter_dtype`."""

    @abstractmethod
    def detach(self, slot: int) -> None:
        """Empties a slot, if it is filled."""

    @abstractmethod
    def __call__(self, x: Tensor, adapted: Any) -> Tensor:
        """Adds each row's own terms before the activation. `adapted` is from `begin_adapted`."""


class AttentionOp(ABC):
    """One layer's attention, with its cache."""

    @abstractmethod
    def allocate(self, pages: int) -> None:
        """Replaces the cache with an empty one."""

    @abstractmethod
    def __call__(self, qkv: Tensor, metadata: Any) -> Tensor:
        """Caches the step's keys and values, and attends. It may overwrite `qkv`. `metadata` is from `begin`."""

    @abstractmethod
    def share(self, spec: Attention) -> "AttentionOp":
        """For a later layer that has only queries, and reads whatever cache this one has."""


class RecurrentOp(ABC):
    """One layer's recurrence, with a state in each slot."""

    states: Tensor  # float32 [slot, element]

    def __init__(self, spec: DeltaNet, settings: BackendSettings) -> None:
        self.spec = spec
        self.settings = settings

    def allocate(self, slots: int) -> None:
        self.states = lazy_zeros((slots, self.spec.state_elements), torch.float32, self.settings.device)

    def copy_state(self, source: int, target: int) -> None:
        self.states[target].copy_(self.states[source])

    @abstractmethod
    def __call__(self, qkv: Tensor, gates: Tensor, metadata: Any) -> Tensor:
        """Advances each span's state, in its slot of `Spans.state_slots`, and gives [row, value_width].

        A span that starts at position 0 starts from zeros, whatever its slot holds. Spans that only pad a batch share
        a slot. `gates` has z [value_width], then b and a [value head]. It may overwrite both inputs.
        """


class Backend(ABC):
    def __init__(self, settings: BackendSettings) -> None:
        self.settings = settings

    @abstractmethod
    def place(self, weight: Tensor) -> Tensor:
        """A two-dimensional tensor of a checkpoint, on the device. Floats get the type that the products want."""

    @abstractmethod
    def norm(self, spec: Norm) -> NormOp: ...

    def linear(self, spec: Linear) -> LinearOp:
        return self.adaptable_linear(spec).plain

    @abstractmethod
    def adaptable_linear(self, spec: Linear) -> AdaptableLinear:
        """The product for the form that the weights have."""

    def embedding(self, weight: Weight) -> EmbeddingOp:
        """The weight must be on the device already, so that a tied head can share it."""
        dtype = self.settings.dtype
        if isinstance(weight, FloatWeight):
            return lambda indices: weight.values.index_select(0, indices).to(dtype)
        return self._packed_embedding(weight)

    @abstractmethod
    def _packed_embedding(self, weight: PackedWeight) -> EmbeddingOp: ...

    @abstractmethod
    def attention(self, spec: Attention) -> AttentionOp: ...

    @abstractmethod
    def head_linear(self, weights: Tensor) -> LinearOp:
        """Floats [head, outputs, inputs]. From [row, head * inputs] to [row, head * outputs], each head by its own."""

    @abstractmethod
    def router(self, spec: Router) -> RouterOp: ...

    @abstractmethod
    def experts(self, spec: Experts) -> ExpertsOp: ...

    @abstractmethod
    def delta_net(self, spec: DeltaNet) -> RecurrentOp: ...

    @abstractmethod
    def begin(self, spans: Spans) -> Any:
        """Works out a step's attention metadata, once for all layers."""

    @abstractmethod
    def begin_adapted(self, slots: Integers) -> Any:
        """Takes the slot of each row's adapter, or `NO_ADAPTER`, once for all layers."""

    @abstractmethod
    def choose_tokens(self, logits: Tensor, request: SamplingRequest) -> Tensor:
        """For each row of contiguous float32 logits, an int64 token or `NO_TOKEN`. It may overwrite the logits."""


def lazy_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros that, on the CPU, take memory only once they are written."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    memory = mmap.mmap(-1, prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=dtype).view(*shape)
