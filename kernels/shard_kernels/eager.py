"""What the back ends that are written in PyTorch share. Each of them adds only its own attention product."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any, assert_never

import numpy
import torch
from torch import Tensor
from torch.nn import functional

from shard_kernels.interface import (
    Attention,
    AttentionOp,
    Backend,
    BackendSettings,
    EmbeddingOp,
    Linear,
    LinearOp,
    Norm,
    NormOp,
    lazy_zeros,
)
from shard_kernels.packed.weight import PackedWeight, stack
from shard_kernels.page_table import Spans
from shard_kernels.sampling.request import SamplingRequest
from shard_kernels.torch_ops import ACTIVATIONS, TorchOps
from shard_kernels.transfer import upload_array
from shard_kernels.weights import FloatWeight, Weight


class EagerMetadata:
    """A step's attention metadata, with its tensors on the device."""

    def __init__(self, spans: Spans, settings: BackendSettings) -> None:
        self.spans = spans
        self.positions, self.slots = upload_array(numpy.stack([spans.positions, spans.slots]), settings.device)

    def slots_of(self, seats: Tensor | int, positions: Tensor) -> Tensor:
        table = self.spans.table
        pages = table.device[seats, positions // table.page_size].long()
        return pages * table.page_size + positions % table.page_size


def visible(queries: Tensor, keys: Tensor, window: int) -> Tensor:
    """Which key positions each query position may attend to."""
    causal = keys <= queries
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

    def linear(self, spec: Linear) -> LinearOp:
        biases = [bias.to(self.settings.device, self.settings.dtype) for bias in spec.biases]
        if stacked := self._stack(spec.weights):
            product = self._product(stacked, torch.cat(biases) if biases else None)
        else:
            parts = [self._product(weight, bias) for weight, bias in zip_longest(spec.weights, biases)]
            product = partial(_side_by_side, parts)
        finish = partial(self.ops.gate, spec.activation) if spec.gated else ACTIVATIONS[spec.activation]
        return lambda x: finish(product(x))

    def embedding(self, weight: Weight) -> EmbeddingOp:
        if isinstance(weight, PackedWeight):
            return self.ops.packed_embedding(weight, self.settings.dtype)
        return super().embedding(weight)

    def begin(self, spans: Spans) -> Any:
        return EagerMetadata(spans, self.settings)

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

    keys: Tensor
    values: Tensor

    def __init__(self, backend: EagerBackend, spec: Attention) -> None:
        if spec.query_norm and spec.key_norm:
            query_norm = backend.place_norm(spec.query_norm)
            key_norm = backend.place_norm(spec.key_norm)
            spec = replace(spec, query_norm=query_norm, key_norm=key_norm)
        self.spec = spec
        self.settings = backend.settings
        self._ops = backend.ops

    def allocate(self, pages: int) -> None:
        shape = (2, pages * self.settings.page_size, self.spec.kv_heads, self.spec.head_dim)
        self.keys, self.values = lazy_zeros(shape, self.settings.dtype, self.settings.device)

    def __call__(self, qkv: Tensor, metadata: Any) -> Tensor:
        queries = self._ops.rotate_and_cache(self.spec, qkv, self.keys, self.values, metadata)
        return self.attend(queries, metadata).flatten(1)

    @abstractmethod
    def attend(self, queries: Tensor, step: Any) -> Tensor:
        """From [tokens, heads, head_dim] to the same, over the cache."""
