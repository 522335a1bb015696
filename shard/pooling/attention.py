"""Attention in which all tokens of an input see each other, for several inputs one after another."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from shard.architecture.spec import ModelSpec
from shard.batch import pages_for
from shard_kernels.interface import Attention, Backend
from shard_kernels.page_table import Span, Spans

Attend = Callable[[Tensor], Tensor]
"""From each row's queries, keys and values to its result."""

BeginAttention = Callable[[Sequence[int]], Attend]
"""From the lengths of a batch's inputs to what all of its layers attend with."""


def attention_of(spec: ModelSpec) -> Attention:
    (attention,) = spec.attentions
    return Attention(attention.heads, attention.heads, attention.head_dim, attention.head_dim**-0.5, sees_ahead=True)


class TorchAttention:
    """One call for each run of equally long inputs. On a CPU that beats the back end, which first fills a cache."""

    def __init__(self, spec: Attention, dtype: torch.dtype) -> None:
        self._spec = spec
        self._dtype = dtype

    def __call__(self, lengths: Sequence[int]) -> Attend:
        return partial(self._attend, [(len(list(run)), length) for length, run in groupby(lengths)])

    def _attend(self, runs: Sequence[tuple[int, int]], qkv: Tensor) -> Tensor:
        """Any rows after the last input get zeros."""
        heads = (self._spec.heads, self._spec.head_dim)
        sizes = [count * length for count, length in runs]
        *parts, rest = qkv.to(self._dtype).split_with_sizes([*sizes, len(qkv) - sum(sizes)])
        results = []
        for (count, length), part in zip(runs, parts, strict=True):
            queries, keys, values = part.view(count, length, 3, *heads).permute(2, 0, 3, 1, 4).unbind()
            result = functional.scaled_dot_product_attention(queries, keys, values)
            results.append(result.transpose(1, 2).reshape(count * length, -1))
        return torch.cat([*results, rest.new_zeros(len(rest), results[0].shape[1])])


class BackendAttention:
    """One call for the whole batch. All layers take turns with one layer's cache, since none reads it again."""

    def __init__(self, spec: Attention, backend: Backend) -> None:
        self._backend = backend
        self._attention = backend.attention(spec)

    def __call__(self, lengths: Sequence[int]) -> Attend:
        settings = self._backend.settings
        each_input = []
        pages = 0
        for length in lengths:
            first_page = pages
            pages += pages_for(length, settings.page_size)
            each_input.append(Span(0, length, range(first_page, pages)))
        self._attention.allocate(pages)  # anew, so that an earlier input's NaN is gone
        spans = Spans.of(each_input, settings.page_size, settings.device)
        spans.last_keys = (spans.lengths - 1).repeat(spans.lengths)
        metadata = self._backend.begin(spans)
        return lambda qkv: self._attention(qkv.to(settings.dtype), metadata)
