"""Computes latent attention without ever expanding the cache.

A head's key is K @ latent, so its score is (query @ K) @ latent: the query is moved to the latents instead. Likewise
the softmax averages the latents, and only that average is expanded to a value.
"""

import torch
from torch import Tensor

from shard.architecture.cache import CacheSize
from shard.architecture.layers.latent_attention import LATENT_NORM, LatentAttentionSpec
from shard.architecture.sharding import RankShare
from shard.models.layers.base import Mixer
from shard.models.layers.binder import Binder
from shard.models.step import Step
from shard_kernels.interface import Attention


class LatentAttention(Mixer):
    def __init__(self, spec: LatentAttentionSpec, binder: Binder) -> None:
        backend = binder.backend
        kernel = latent_kernel(spec, binder.share, binder.rotary_table(spec.rope))
        self._spec = spec
        self._heads = kernel.heads

        self._compress = binder.projection("query_latent" if spec.query_rank else "query", "latent")
        self._latent_norm = binder.norm_op("latent_norm", LATENT_NORM)
        if spec.query_rank:
            self._query_norm = binder.norm_op("query_norm", LATENT_NORM)
            self._query = binder.projection("query")

        to_keys, to_values = _load_expansions(spec, binder, kernel.heads)
        self._to_latent = backend.head_linear(to_keys.mT.contiguous())
        self._to_values = backend.head_linear(to_values.contiguous())
        self._attention = backend.attention(kernel)
        self.output = binder.projection("output")

    def allocate(self, size: CacheSize) -> None:
        self._attention.allocate(size.pages)

    def mix(self, x: Tensor, step: Step) -> Tensor:
        spec = self._spec
        rows = len(x)
        compressed = self._compress(x, step)
        queries, latent, rotated_key = compressed.tensor_split([-spec.cached_dim, -spec.rotated_dim], dim=1)

        heads = x.new_empty(rows, self._heads + 1, spec.cached_dim)  # the queries, and then the one key
        rotated, unrotated = heads.split_with_sizes([spec.rotated_dim, spec.latent_dim], dim=2)
        rotated[:, -1] = self._in_halves(rotated_key)
        unrotated[:, -1] = self._latent_norm(latent.contiguous(), None)

        if spec.query_rank:
            queries = self._query(self._query_norm(queries.contiguous(), None), step)
        plain_queries, rotated_queries = queries.view(rows, self._heads, -1).tensor_split([spec.plain_dim], dim=2)
        rotated[:, :-1] = self._in_halves(rotated_queries)
        unrotated[:, :-1] = self._to_latent(plain_queries.contiguous().flatten(1)).view(rows, self._heads, -1)

        return self._to_values(self._attention(heads.flatten(1), step.attention_metadata))

    def _in_halves(self, rotated: Tensor) -> Tensor:
        """The kernels turn one half of the dimensions with the other."""
        if not self._spec.pairs_neighbours:
            return rotated
        return torch.unflatten(rotated, -1, (-1, 2)).mT.flatten(-2)


def _load_expansions(spec: LatentAttentionSpec, binder: Binder, heads: int) -> list[Tensor]:
    """That of the keys and that of the values, each [head, dimension, latent]."""

    def by_head(key: str) -> Tensor:
        return torch.unflatten(binder.loader.floats(binder.prefix + key), 0, (heads, -1))

    if spec.names.key_expansion:
        return [by_head("key_expansion").mT, by_head("expansion")]
    return list(by_head("expansion").split_with_sizes([spec.plain_dim, spec.value_dim], dim=1))


def latent_kernel(spec: LatentAttentionSpec, share: RankShare, rotary: Tensor) -> Attention:
    heads = len(share.items(spec.heads))
    return Attention(heads, 1, spec.cached_dim, spec.scale, rotary=rotary, latent_dim=spec.latent_dim)
