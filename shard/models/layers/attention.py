"""Computes the attention mixer."""

from dataclasses import replace

from torch import Tensor

from shard.architecture.layers.attention import AttentionSpec
from shard.architecture.sharding import RankShare
from shard.models.layers.base import Mixer
from shard.models.layers.binder import Binder
from shard.models.step import Step
from shard_kernels.interface import Attention


class SelfAttention(Mixer):
    def __init__(self, spec: AttentionSpec, binder: Binder) -> None:
        kernel = attention_kernel(spec, binder.share, binder.rotary_table(spec.rope) if spec.rope else None)
        if spec.names.query_norm:
            kernel = replace(kernel, query_norm=binder.norm("query_norm"), key_norm=binder.norm("key_norm"))
        self._qkv = binder.projection("query", "key", "value")
        self._attention = binder.backend.attention(kernel)
        self.output = binder.projection("output")

    def allocate(self, pages: int) -> None:
        self._attention.allocate(pages)

    def mix(self, x: Tensor, step: Step) -> Tensor:
        return self._attention(self._qkv(x, step), step.attention_metadata)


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
    )
