"""An encoder that is built like BERT, on the tokens of several inputs one after another.

Its products are torch's on every device. For hundreds of rows, those are faster than the cpu back end's.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy
import torch
from torch import Tensor
from torch.nn import functional

from shard.architecture.layers.mlp import MlpSpec
from shard.architecture.spec import ModelSpec
from shard.engine.sequence import SequenceState
from shard.models.loader import Loader
from shard.pooling.attention import BeginAttention
from shard_kernels.page_table import Integers, count_within, running_sum
from shard_kernels.transfer import upload_array

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": torch.ops.aten.gelu_,
    "gelu_tanh": partial(torch.ops.aten.gelu_, approximate="tanh"),
    "relu": torch.relu_,
    "silu": partial(functional.silu, inplace=True),
}
# On a CPU, torch compiles and keeps a bfloat16 product for each number of rows, so those are rounded up to this.
_BFLOAT16_ROWS = 16


class Product(NamedTuple):
    weight: Tensor
    bias: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        """The result has the type of the weights."""
        return functional.linear(self.with_spare_rows(x.to(self.weight.dtype)), self.weight, self.bias)[: len(x)]

    def with_spare_rows(self, x: Tensor) -> Tensor:
        spare = -len(x) % _BFLOAT16_ROWS if x.is_cpu and self.weight.dtype == torch.bfloat16 else 0
        return functional.pad(x, (0, 0, 0, spare)) if spare else x


class _Norm(NamedTuple):
    weight: Tensor
    bias: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


class _Layer(NamedTuple):
    qkv: Product
    output: Product
    after_attention: _Norm
    up: Product
    down: Product
    after_mlp: _Norm


class EncoderWeights:
    """All lanes share them. The hidden state, and so all but the products, is in float32."""

    def __init__(self, spec: ModelSpec, loader: Loader, device: torch.device, product_dtype: torch.dtype) -> None:
        self.spec = spec
        self._loader = loader
        self._device = device
        self._product_dtype = product_dtype
        self.embedding = loader.floats("embedding")
        self.positions = loader.tensor("positions")
        self.token_types = self._floats("token_types") if spec.token_types else None
        self.first_norm = self._norm("final_norm")
        self.layers = [self._layer(f"{index}.") for index in range(len(spec.layers))]

    def _layer(self, prefix: str) -> _Layer:
        return _Layer(
            self._product(*(f"{prefix}mixer.{key}" for key in ("query", "key", "value"))),
            self._product(f"{prefix}mixer.output"),
            self._norm(f"{prefix}after_mixer"),
            self._product(f"{prefix}feed_forward.up"),
            self._product(f"{prefix}feed_forward.down"),
            self._norm(f"{prefix}after_feed_forward"),
        )

    def _product(self, *keys: str) -> Product:
        weight = torch.cat([self._loader.floats(key).to(self._product_dtype) for key in keys])
        bias = torch.cat([bias for key in keys if (bias := self._loader.bias(key)) is not None])
        return Product(weight, bias.to(self._device, self._product_dtype))

    def _norm(self, key: str) -> _Norm:
        return _Norm(self._floats(f"{key}.weight"), self._floats(f"{key}.bias"), self.spec.norm.eps)

    def _floats(self, key: str) -> Tensor:
        return self._loader.tensor(key).to(self._device, torch.float32)


def second_segment(sequence: SequenceState) -> int:
    """Where the second text of a pair begins, or else where the input ends."""
    return (sequence.pooling.second_segment if sequence.pooling else 0) or len(sequence.tokens)


class Encoder:
    def __init__(self, weights: EncoderWeights, attention: BeginAttention, layer_done: Callable[[], None]) -> None:
        self._weights = weights
        self._begin_attention = attention
        self._layer_done = layer_done
        mlp = weights.spec.layers[0].feed_forward
        assert isinstance(mlp, MlpSpec)
        self._activation = _ACTIVATIONS[mlp.activation]

    def __call__(self, batch: Sequence[SequenceState], wanted: Sequence[range]) -> Tensor:
        """The last hidden states at each input's `wanted` positions."""
        layers = self._weights.layers
        lengths = numpy.array([len(sequence.tokens) for sequence in batch])
        wanted_rows = sum(map(len, wanted))
        attend = self._begin_attention(lengths.tolist())
        x = layers[0].qkv.with_spare_rows(self._embed(batch, lengths))
        for layer in layers:
            mixed = attend(layer.qkv(x))
            self._layer_done()  # for a long input, attention is the greater half of a layer
            if layer is layers[-1] and wanted_rows < lengths.sum():  # from here on, no row depends on another
                runs = zip(running_sum(lengths), wanted, strict=False)
                rows = numpy.concatenate([first + numpy.arange(each.start, each.stop) for first, each in runs])
                kept = upload_array(rows, x.device)
                x, mixed = x[kept], mixed[kept]
            x = layer.after_attention(x.add_(layer.output(mixed)))
            x = layer.after_mlp(x.add_(layer.down(self._activation(layer.up(x)))))
            self._layer_done()
        return x[:wanted_rows]

    def _embed(self, batch: Sequence[SequenceState], lengths: Integers) -> Tensor:
        weights = self._weights
        tokens = numpy.concatenate([sequence.tokens for sequence in batch])
        positions = count_within(lengths)
        types = positions >= numpy.repeat([*map(second_segment, batch)], lengths)
        if weights.spec.first_position:
            positions = _positions_after_padding(tokens, lengths, weights.spec.first_position - 1)
        indices = upload_array(numpy.stack([tokens, positions, types]), weights.embedding.device)
        x = weights.embedding.index_select(0, indices[0]).float()
        if weights.token_types is not None:  # RoBERTa has one type, for both texts of a pair
            x += weights.token_types.index_select(0, indices[2].clamp(max=len(weights.token_types) - 1))
        x += weights.positions.index_select(0, indices[1])
        return weights.first_norm(x)


def _positions_after_padding(tokens: Integers, lengths: Integers, padding: int) -> Integers:
    """RoBERTa counts from the id of its padding, and does not count that token if a text spells it out."""
    counts = tokens != padding
    counted = counts.cumsum()
    before = (counted - counts)[running_sum(lengths)[:-1]].repeat(lengths)
    positions: Integers = padding + (counted - before) * counts
    return positions
