"""DeepSeek's multi-head latent attention. All heads' keys and values follow from one short vector, which is cached."""

from dataclasses import dataclass, replace

from shard.architecture.cache import KvCacheSpec
from shard.architecture.layers.base import LayerContext, MixerSpec
from shard.architecture.layers.norm import NormSpec
from shard.architecture.rope import Rope
from shard.architecture.sharding import RankShare, scaled
from shard.formats.slices import MatrixSlice, ParameterTable

LATENT_NORM = NormSpec(eps=1e-6)  # whatever the model's other norms have


@dataclass(frozen=True)
class LatentAttentionNames:
    """Its modules in a checkpoint."""

    plain_query: str = "self_attn.q_proj"  # in place of the next three, without a query_rank
    query_latent: str = "self_attn.q_a_proj"
    query_norm: str = "self_attn.q_a_layernorm"
    query: str = "self_attn.q_b_proj"
    latent: str = "self_attn.kv_a_proj_with_mqa"
    latent_norm: str = "self_attn.kv_a_layernorm"
    expansion: str = "self_attn.kv_b_proj"  # each head's rows for its key, and then for its value
    key_expansion: str = ""  # if set, it has each head's rows for its key, transposed, and `expansion` only the others
    output: str = "self_attn.o_proj"


@dataclass(frozen=True)
class LatentAttentionSpec(MixerSpec):
    """Ranks divide the heads. Each has the whole latent, and so the whole cache."""

    heads: int
    query_rank: int  # of the queries' own latent; 0 if they come straight from the hidden state
    latent_dim: int
    plain_dim: int  # of a head's query and key, without the rotated dimensions
    rotated_dim: int
    value_dim: int
    rope: Rope
    scale: float  # of the scores
    pairs_neighbours: bool = True  # whether RoPE turns dimension 2i with 2i + 1, and not one half with the other
    bias: bool = False
    names: LatentAttentionNames = LatentAttentionNames()

    @property
    def max_ranks(self) -> int:
        return self.heads

    @property
    def max_positions(self) -> int:
        return self.rope.max_positions

    @property
    def cached_dim(self) -> int:
        return self.rotated_dim + self.latent_dim

    def parameters(self, context: LayerContext) -> ParameterTable:
        names = self.names
        prefix = context.prefix
        heads = context.share.items(self.heads)

        def by_head(module: str, dim: int, inputs: int) -> MatrixSlice:
            return MatrixSlice(prefix + module, self.heads * dim, inputs, (scaled(heads, dim),), range(inputs))

        def compression(module: str, outputs: int) -> MatrixSlice:
            return context.whole_matrix(module, outputs, context.hidden_size, bias=self.bias)

        query_dim = self.plain_dim + self.rotated_dim
        table: ParameterTable = {}
        if self.query_rank:
            table["query_latent"] = compression(names.query_latent, self.query_rank)
            table |= LATENT_NORM.parameters("query_norm", prefix + names.query_norm, self.query_rank)
            table["query"] = by_head(names.query, query_dim, self.query_rank)
        else:
            table["query"] = by_head(names.plain_query, query_dim, context.hidden_size)
        table["latent"] = compression(names.latent, self.cached_dim)
        table |= LATENT_NORM.parameters("latent_norm", prefix + names.latent_norm, self.latent_dim)
        # The keys' half of it is multiplied from the other side, which a packed matrix cannot be.
        expanded_dim = self.value_dim if names.key_expansion else self.plain_dim + self.value_dim
        table["expansion"] = replace(by_head(names.expansion, expanded_dim, self.latent_dim), as_floats=True)
        if names.key_expansion:
            of_keys = by_head(names.key_expansion, self.latent_dim, self.plain_dim)
            table["key_expansion"] = replace(of_keys, as_floats=True)
        inputs = self.heads * self.value_dim
        columns = scaled(heads, self.value_dim)
        table["output"] = context.output_projection(names.output, inputs, columns, bias=self.bias)
        return table

    def cache(self, share: RankShare) -> KvCacheSpec:
        return KvCacheSpec(kv_heads=1, head_dim=self.cached_dim, has_values=False)

    def activations_per_token(self, share: RankShare) -> int:
        of_a_head = 4 * self.cached_dim + 2 * (self.plain_dim + self.value_dim)
        return len(share.items(self.heads)) * of_a_head + 3 * (self.query_rank + self.cached_dim)
