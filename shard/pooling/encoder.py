"""An encoder that is built like BERT, on the tokens of several inputs one after another.

Attention is the back end's. The products are torch's, whose libraries are the faster ones for hundreds of rows.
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
from shard.batch import pages_for
from shard.engine.sequence import SequenceState
from shard.models.loader import Loader
from shard_kernels.interface import Attention, Backend
from shard_kernels.page_table import Integers, Span, Spans
from shard_kernels.transfer import upload_array

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": torch.relu_,
    "silu": functional.silu,
}
# On a CPU, torch compiles and keeps a bfloat16 product for each number of rows, so those are rounded up to this.
_BFLOAT16_ROWS = 16


class Product(NamedTuple):
    weight: Tensor
    bias: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        """The result has the type of the weights."""
        rows = len(x)
        x = x.to(self.weight.dtype)
        if x.is_cpu and x.dtype == torch.bfloat16 and rows % _BFLOAT16_ROWS:
            x = functional.pad(x, (0, 0, 0, -rows % _BFLOAT16_ROWS))
        return functional.linear(x, self.weight, self.bias)[:rows]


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


def attention_of(spec: ModelSpec) -> Attention:
    (attention,) = spec.attentions
    return Attention(attention.heads, attention.heads, attention.head_dim, attention.head_dim**-0.5, sees_ahead=True)


class Encoder:
    """It serves one thread. Its layers take turns with one layer's cache, since nothing is read from it later."""

    def __init__(self, weights: EncoderWeights, backend: Backend, layer_done: Callable[[], None]) -> None:
        self._weights = weights
        self._backend = backend
        self._layer_done = layer_done
        self._attention = backend.attention(attention_of(weights.spec))
        self._pages = 0
        mlp = weights.spec.layers[0].feed_forward
        assert isinstance(mlp, MlpSpec)
        self._activation = _ACTIVATIONS[mlp.activation]

    def __call__(self, batch: Sequence[SequenceState], wanted: Sequence[range]) -> Tensor:
        """The last hidden states at each input's `wanted` positions."""
        settings = self._backend.settings
        spans = self._spans_of(batch)
        metadata = self._backend.begin(spans)
        x = self._embed(batch, spans)
        for layer in self._weights.layers:
            mixed = self._attention(layer.qkv(x).to(settings.dtype), metadata)
            if layer is self._weights.layers[-1] and sum(map(len, wanted)) < len(x):
                runs = zip(spans.first_rows, wanted, strict=False)
                rows = numpy.concatenate([first + numpy.arange(each.start, each.stop) for first, each in runs])
                kept = upload_array(rows, settings.device)
                x, mixed = x[kept], mixed[kept]
            x = layer.after_attention(x.add_(layer.output(mixed)))
            x = layer.after_mlp(x.add_(layer.down(self._activation(layer.up(x)))))
            self._layer_done()
        return x

    def _spans_of(self, batch: Sequence[SequenceState]) -> Spans:
        settings = self._backend.settings
        each_input = []
        pages = 0
        for sequence in batch:
            first_page = pages
            pages += pages_for(len(sequence.tokens), settings.page_size)
            each_input.append(Span(0, len(sequence.tokens), range(first_page, pages)))
        if pages > self._pages:
            self._pages = pages
            self._attention.allocate(pages)
        spans = Spans.of(each_input, settings.page_size, settings.device)
        spans.last_keys = (spans.lengths - 1).repeat(spans.lengths)
        return spans

    def _embed(self, batch: Sequence[SequenceState], spans: Spans) -> Tensor:
        weights = self._weights
        tokens = numpy.concatenate([sequence.tokens for sequence in batch])
        types = spans.positions >= numpy.repeat([*map(second_segment, batch)], spans.lengths)
        indices = upload_array(numpy.stack([tokens, self._positions(tokens, spans), types]), weights.embedding.device)
        x = weights.embedding.index_select(0, indices[0]).float()
        if weights.token_types is not None:  # RoBERTa has one type, for both texts of a pair
            x += weights.token_types.index_select(0, indices[2].clamp(max=len(weights.token_types) - 1))
        x += weights.positions.index_select(0, indices[1])
        return weights.first_norm(x)

    def _positions(self, tokens: Integers, spans: Spans) -> Integers:
        """RoBERTa counts from the id of its padding, and does not count that token if a text spells it out."""
        padding = self._weights.spec.first_position - 1
        if padding < 0:
            return spans.positions
        counts = tokens != padding
        counted = counts.cumsum()
        before = (counted - counts)[spans.first_rows[:-1]].repeat(spans.lengths)
        positions: Integers = padding + (counted - before) * counts
        return positions
