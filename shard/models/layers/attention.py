"""Computes the attention mixer."""

from dataclasses import replace

import torch
from torch import Tensor

from shard.architecture.cache import CacheSize
from shard.architecture.layers.attention import AttentionSpec, QueryScaling
from shard.architecture.sharding import RankShare
from shard.models.layers.base import Mixer
from shard.models.layers.binder import Binder
from shard.models.step import Step
from shard_kernels.interface import Attention, Norm


class SelfAttention(Mixer):
    def __init__(self, spec: AttentionSpec, binder: Binder) -> None:
        names = spec.names
        device = binder.backend.settings.device
        kernel = _with_weights(spec, binder)
        self._window = spec.window
        self._cache = spec.cache(binder.share)
        self._query_width = kernel.heads * kernel.head_dim

        keys = [key for key, module in (("query", names.query), ("key", names.key), ("value", names.value)) if module]
        self._qkv = binder.projection(*keys)
        columns = _input_columns(spec, kernel)
        self._columns = None if columns is None else columns.to(device)
        self._query_factors = None
        if spec.query_scaling:
            self._query_factors = _query_factors(spec.query_scaling, binder.max_context).to(device)
        self._gate = binder.projection("output_gate", activation="sigmoid") if spec.has_output_gate else None
        self.output = binder.projection("output")

        if spec.reads_layer is None:
            self._attention = binder.backend.attention(kernel)
        else:
            self._attention = binder.attention_ops[spec.reads_layer].share(kernel)
        binder.attention_ops.append(self._attention)

    def allocate(self, size: CacheSize) -> None:
        if self._cache:
            self._attention.allocate(size.of(self._cache))

    def mix(self, x: Tensor, step: Step) -> Tensor:
        qkv = self._qkv(x, step)
        if self._columns is not None:
            qkv = qkv.index_select(1, self._columns)
        if self._query_factors is not None:
            qkv[:, : self._query_width].mul_(self._query_factors.index_select(0, step.positions))
        attended = self._attention(qkv, step.metadata_for(self._window))
        return attended.mul_(self._gate(x, step)) if self._gate else attended


def attention_kernel(spec: AttentionSpec, share: RankShare, rotary: Tensor | None) -> Attention:
    """Describes this rank's heads to a back end, without any weights."""
    heads = spec.heads_of(share)
    return Attention(
        heads=len(heads.query),
        kv_heads=len(heads.kv),
        head_dim=spec.head_dim,
        scale=spec.scale or spec.head_dim**-0.5,
        window=spec.window,
        softcap=spec.softcap,
        rotary=rotary,
        rotary_axes=spec.rope.axes if spec.rope else (),
        sees_ahead=spec.sees_ahead,
        queries_only=spec.reads_layer is not None,
    )


def _with_weights(spec: AttentionSpec, binder: Binder) -> Attention:
    order = _head_order(spec)

    def head_norm(key: str) -> Norm:
        norm = binder.norm(key)
        return replace(norm, weight=norm.weight[order])

    names = spec.names
    weightless = Norm(torch.ones(spec.head_dim), None, binder.spec.norm.eps, centered=False)
    return replace(
        attention_kernel(spec, binder.share, binder.rotary_table(spec.rope) if spec.rope else None),
        query_norm=head_norm("query_norm") if names.query_norm else None,
        key_norm=head_norm("key_norm") if names.key_norm else None,
        value_norm=weightless if spec.normalizes_values else None,
        sinks=binder.tensor("sinks") if names.sinks else None,
    )


def _head_order(spec: AttentionSpec) -> Tensor:
    """The dimensions of a query or key, with those that RoPE turns first, as the kernels want. No score changes."""
    dimensions = torch.arange(spec.head_dim)
    if not spec.rope or not spec.rope.spans_the_head:
        return dimensions
    halves = dimensions.view(2, -1)
    pairs = len(spec.rope.frequencies)
    return torch.cat([halves[:, :pairs].flatten(), halves[:, pairs:].flatten()])


def _input_columns(spec: AttentionSpec, kernel: Attention) -> Tensor | None:
    """Which of the projection's outputs each of the kernel's inputs is, or None if they are the same."""
    columns = torch.arange(kernel.qkv_width).view(-1, spec.head_dim)
    queries, keys, values = columns.split_with_sizes(kernel.input_heads)
    order = _head_order(spec)
    wanted = torch.cat([queries[:, order], keys[:, order], values if spec.names.value else keys])
    return None if torch.equal(wanted, columns) else wanted.flatten()


def _query_factors(scaling: QueryScaling, positions: int) -> Tensor:
    """float32 [position, 1]"""
    periods = torch.arange(positions)[:, None] // scaling.period
    return (1 + scaling.beta * periods.double().log1p()).float()
