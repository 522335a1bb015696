"""What the back ends that are written in PyTorch share. Each of them adds only its own attention product."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any, assert_never

import numpy
import torch
from torch import Tensor
from torch.nn import functional

from shard_kernels.experts.definition import Expert, Experts, Router
from shard_kernels.experts.stacks import stack_experts
from shard_kernels.interface import (
    AdaptableLinear,
    Attention,
    AttentionOp,
    Backend,
    BackendSettings,
    DeltaNet,
    EmbeddingOp,
    ExpertsOp,
    Linear,
    LinearOp,
    Norm,
    NormOp,
    RecurrentOp,
    RouterOp,
    layers_of_expert,
    lazy_zeros,
)
from shard_kernels.low_rank.with_torch import StackedTerms
from shard_kernels.packed.weight import PackedWeight, stack
from shard_kernels.page_table import Integers, Spans
from shard_kernels.sampling.request import SamplingRequest
from shard_kernels.torch_ops import ACTIVATIONS, TorchOps
from shard_kernels.transfer import upload_array
from shard_kernels.weights import FloatWeight, Weight


class EagerMetadata:
    """A step's attention metadata, with its tensors on the device."""

    def __init__(self, spans: Spans, settings: BackendSettings) -> None:
        self.spans = spans
        self.positions, self.slots = upload_array(numpy.stack([spans.positions, spans.slots]), settings.device)
        self._tables: dict[Callable[[Spans], Integers], Tensor] = {}

    def derive_always(self, derivation: Callable[[Spans], Integers]) -> Tensor:
        """A table that is worked out once for all layers."""
        if derivation not in self._tables:
            self._tables[derivation] = upload_array(derivation(self.spans), self.slots.device)
        return self._tables[derivation]

    @cached_property
    def rotary_positions(self) -> Tensor:
        return upload_array(self.spans.rotary_positions, self.slots.device)

    @cached_property
    def last_keys(self) -> Tensor:
        return upload_array(self.spans.last_keys, self.slots.device)

    def slots_of(self, seats: Tensor | int, positions: Tensor) -> Tensor:
        table = self.spans.table
        pages = table.device[seats, positions // table.page_size].long()
        return pages * table.page_size + positions % table.page_size


def visible(queries: Tensor, keys: Tensor, window: int, last_keys: Tensor | None = None) -> Tensor:
    """Which key positions each query position may attend to. By default it sees no further than itself."""
    causal = keys <= (queries if last_keys is None else last_keys)
    return causal & (keys > queries - window) if window else causal


class EagerBackend(Backend):
    ops = TorchOps()

    def place(self, weight: Tensor) -> Tensor:
        dtype = self.settings.weight_dtype if weight.is_floating_point() else None
        return weight.to(self.settings.device, dtype)

    def place_norm(self, spec: Norm) -> Norm:
        weight = spec.weight.to(self.settings.device, torch.float32)
        bias = None if spec.bias is None else spec.bias.to(weight)
        return replace(spec, weight=weight, bias=bias)

    def norm(self, spec: Norm) -> NormOp:
        return partial(self.ops.add_and_normalize, self.place_norm(spec))

    def adaptable_linear(self, spec: Linear) -> AdaptableLinear:
        biases = [bias.to(self.settings.device, self.settings.dtype) for bias in spec.biases]
        if stacked := self._stack(spec.weights):
            product = self._product(stacked, torch.cat(biases) if biases else None)
        else:
            parts = [self._product(weight, bias) for weight, bias in zip_longest(spec.weights, biases)]
            product = partial(_side_by_side, parts)
        finish = partial(self.ops.gate, spec.activation) if spec.gated else ACTIVATIONS[spec.activation]
        return StackedTerms(product, finish, [weight.outputs for weight in spec.weights], self.settings.device)

    def _packed_embedding(self, weight: PackedWeight) -> EmbeddingOp:
        return self.ops.packed_embedding(weight, self.settings.dtype)

    def head_linear(self, weights: Tensor) -> LinearOp:
        placed = weights.to(self.settings.device, self.settings.dtype)

        def run(x: Tensor) -> Tensor:
            by_head = x.reshape(len(x), len(placed), -1).transpose(0, 1)
            return torch.bmm(by_head, placed.mT).transpose(0, 1).reshape(len(x), -1)

        return run

    def router(self, spec: Router) -> RouterOp:
        tensors: dict[str, Any] = {name: value for name, value in vars(spec).items() if isinstance(value, Tensor)}
        placed = {name: tensor.to(self.settings.device, torch.float32).contiguous() for name, tensor in tensors.items()}
        return self.ops.router(replace(spec, **placed))

    def experts(self, spec: Experts) -> ExpertsOp:
        return self.ops.experts(stack_experts(spec, self.settings), self.settings)

    def one_expert(self, expert: Expert, activation: str) -> LinearOp:
        up, down = map(self.linear, layers_of_expert(expert, activation))
        return lambda x: down(up(x))

    def delta_net(self, spec: DeltaNet) -> RecurrentOp:
        return self.ops.delta_net(spec, self.settings)

    def begin(self, spans: Spans) -> Any:
        return EagerMetadata(spans, self.settings)

    def begin_adapted(self, slots: Integers) -> Tensor:
        return upload_array(slots, self.settings.device)[:, None]

    def choose_tokens(self, logits: Tensor, request: SamplingRequest) -> Tensor:
        return self.ops.choose_tokens(logits, request)

    def _product(self, weight: Weight, bias: Tensor | None) -> LinearOp:
        """Chooses the product for the weight's form."""
        product: LinearOp
        match weight:
            case FloatWeight():
                values = self.place(weight.values)
                if values.dtype == self.settings.dtype:
                    return partial(functional.linear, weight=values, bias=bias)
                multiply = self.ops.narrow_product if self.settings.narrow_products else self.ops.widening_product
                product = partial(multiply, FloatWeight(values))
            case PackedWeight():
                product = self._packed_product(weight.to(self.settings.device))
            case _:
                assert_never(weight)
        if bias is None:
            return product
        return lambda x: product(x) + bias

    def _packed_product(self, weight: PackedWeight) -> LinearOp:
        dtype = self.settings.dtype
        narrow = self.settings.coarsest_dtype
        product = self.ops.packed_product(weight, narrow)
        return product if narrow == dtype else lambda x: product(x.to(narrow)).to(dtype)

    def _stack(self, weights: Sequence[Weight]) -> Weight | None:
        """One matrix with the rows of all, so that one launch multiplies with them. None if that cannot be."""
        if len(weights) == 1:
            return weights[0]
        floats = [self.place(each.values) for each in weights if isinstance(each, FloatWeight)]
        if floats:
            return FloatWeight(torch.cat(floats)) if len(floats) == len(weights) else None
        if self.settings.device.type == "cpu":  # a copy would lie beside the matrices that all shards share
            return None
        return stack([each for each in weights if isinstance(each, PackedWeight)])


def _side_by_side(products: Sequence[LinearOp], x: Tensor) -> Tensor:
    return torch.cat([product(x) for product in products], dim=1)


class EagerAttention(AttentionOp):
    """Keeps keys and values as [slot, kv_head, head_dim]. A subclass supplies the product."""

    def __init__(self, backend: EagerBackend, spec: Attention) -> None:
        norms: dict[str, Any] = {
            name: backend.place_norm(value) for name, value in vars(spec).items() if isinstance(value, Norm)
        }
        sinks = None if spec.sinks is None else spec.sinks.to(backend.settings.device, torch.float32).contiguous()
        self.spec = replace(spec, sinks=sinks, **norms)
        self.settings = backend.settings
        self._backend = backend
        self._ops = backend.ops
        self._cache: list[Tensor] = []  # keys and values; the layers that share them have the same list

    @property
    def keys(self) -> Tensor:
        return self._cache[0]

    @property
    def values(self) -> Tensor:
        """Of latent attention, this is a view of the keys."""
        return self._cache[1]

    def allocate(self, pages: int) -> None:
        spec = self.spec
        shape = (1 if spec.latent_dim else 2, pages * self.settings.page_size, spec.kv_heads, spec.head_dim)
        memory = lazy_zeros(shape, self.settings.dtype, self.settings.device)
        keys = memory[0]
        values = keys[:, :, -spec.latent_dim :] if spec.latent_dim else memory[1]
        self._cache[:] = [keys, values]

    def share(self, spec: Attention) -> AttentionOp:
        reader = type(self)(self._backend, spec)
        reader._cache = self._cache
        return reader

    def __call__(self, qkv: Tensor, metadata: Any) -> Tensor:
        queries = self._ops.rotate_and_cache(self.spec, qkv, self.keys, self.values, metadata)
        return self.attend(queries, metadata).flatten(1)

    @abstractmethod
    def attend(self, queries: Tensor, step: Any) -> Tensor:
        """From [tokens, heads, head_dim] to [tokens, heads, value_dim], over the cache."""
