"""The attention mixer: causal, with grouped queries, over a paged cache of keys and values."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from shard.architecture.cache import KvCacheSpec
from shard.architecture.layers.base import LayerContext, MixerSpec
from shard.architecture.rope import Rope
from shard.architecture.sharding import RankShare, divide, scaled, shifted
from shard.checkpoint.errors import CheckpointError
from shard.formats.slices import ParameterTable, TensorSlice, mark_fused


@dataclass(frozen=True)
class AttentionNames:
    """Its modules in a checkpoint. The defaults are Llama's, and "" means that there is no such module."""

    query: str = "self_attn.q_proj"
    key: str = "self_attn.k_proj"
    value: str = "self_attn.v_proj"  # without one, a value is its key before the norm and RoPE
    fused_qkv: str = ""  # one matrix in place of those three
    # Its rows: all queries, all keys, then all values; or each KV head's queries, key and value in turn.
    fused_order: Literal["stacked", "by_kv_head"] = "stacked"
    output: str = "self_attn.o_proj"
    query_norm: str = ""
    key_norm: str = ""
    sinks: str = ""  # a tensor with a score for each head, which takes a share of the softmax and has no value


class QueryScaling(NamedTuple):
    """A query is multiplied by 1 + beta * ln(1 + floor(position / period))."""

    beta: float
    period: int


class RankHeads(NamedTuple):
    """One rank's heads. Each of its KV heads serves equally many of its query heads."""

    query: range
    kv: range


class _StoredHeads(NamedTuple):
    """Where a rank's queries, keys or values are."""

    module: str
    total: int  # heads in that module
    own: list[range]


@dataclass(frozen=True)
class AttentionSpec(MixerSpec):
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None = None
    window: int = 0  # how many of the latest tokens a query sees; 0 is all
    scale: float | None = None  # of the scores; by default head_dim ** -0.5
    softcap: float = 0.0  # of the scores; 0 is none
    qkv_bias: bool = False
    output_bias: bool = False
    names: AttentionNames = AttentionNames()
    normalizes_values: bool = False  # with an RMS norm that has no weight
    has_output_gate: bool = False  # then each head's query is followed by a gate, whose sigmoid multiplies the result
    query_scaling: QueryScaling | None = None
    sees_ahead: bool = False  # whether the tokens of an image see each other
    reads_layer: int | None = None  # if set, it has only queries, and attends to the cache of that earlier layer

    @property
    def max_ranks(self) -> int:
        return self.heads

    @property
    def max_positions(self) -> int | None:
        return self.rope.max_positions if self.rope else None

    @property
    def queries_per_kv_head(self) -> int:
        return self.heads // self.kv_heads

    def check(self) -> None:
        if self.heads % self.kv_heads:
            raise CheckpointError(f"config.json has {self.heads} heads, which {self.kv_heads} KV heads do not divide")

    def heads_of(self, share: RankShare) -> RankHeads:
        if share.ranks <= self.kv_heads:
            kv = share.items(self.kv_heads)
            return RankHeads(scaled(kv, self.queries_per_kv_head), kv)

        # Several ranks hold a copy of the same KV head, and divide its query heads.
        holders_by_kv_head = divide(range(share.ranks), self.kv_heads)
        index = next(index for index, holders in enumerate(holders_by_kv_head) if share.rank in holders)
        holders = holders_by_kv_head[index]
        kv = range(index, index + 1)
        queries_by_holder = divide(scaled(kv, self.queries_per_kv_head), len(holders))
        return RankHeads(queries_by_holder[holders.index(share.rank)], kv)

    def parameters(self, context: LayerContext) -> ParameterTable:
        names = self.names
        heads = self.heads_of(context.share)
        table: ParameterTable = {}
        for key, module in (("query_norm", names.query_norm), ("key_norm", names.key_norm)):
            if module:
                table |= context.norm.parameters(key, context.prefix + module, self.head_dim)
        projections = {}
        for key, stored in self._locate(heads).items():
            rows = [scaled(each, self.head_dim) for each in stored.own]
            outputs = stored.total * self.head_dim
            projections[key] = context.input_projection(stored.module, outputs, rows, bias=self.qkv_bias)
        table.update(mark_fused(projections) if names.fused_qkv else projections)
        if names.sinks:
            table["sinks"] = TensorSlice(context.prefix + names.sinks, (self.heads,), (heads.query,))
        columns = scaled(heads.query, self.head_dim)
        inputs = self.heads * self.head_dim
        table["output"] = context.output_projection(names.output, inputs, columns, bias=self.output_bias)
        return table

    def cache(self, share: RankShare) -> KvCacheSpec | None:
        if self.reads_layer is not None:
            return None
        return KvCacheSpec(len(self.heads_of(share).kv), self.head_dim, self.window)

    def activations_per_token(self, share: RankShare) -> int:
        return 4 * len(self.heads_of(share).query) * self.head_dim  # queries, keys, values and the result

    def _locate(self, heads: RankHeads) -> dict[str, _StoredHeads]:
        names = self.names
        if not names.fused_qkv:
            return self._in_own_modules(heads)
        places = self._stacked(heads) if names.fused_order == "stacked" else self._by_kv_head(heads)
        total = self.heads + 2 * self.kv_heads
        return {key: _StoredHeads(names.fused_qkv, total, own) for key, own in places.items()}

    def _in_own_modules(self, heads: RankHeads) -> dict[str, _StoredHeads]:
        names = self.names
        places = {"query": _StoredHeads(names.query, self.heads, [heads.query])}
        if self.has_output_gate:
            for offset, key in enumerate(("query", "output_gate")):
                own = [range(2 * head + offset, 2 * head + offset + 1) for head in heads.query]
                places[key] = _StoredHeads(names.query, 2 * self.heads, own)
        for key, module in (("key", names.key), ("value", names.value)):
            if module:
                places[key] = _StoredHeads(module, self.kv_heads, [heads.kv])
        return places

    def _stacked(self, heads: RankHeads) -> dict[str, list[range]]:
        return {
            "query": [heads.query],
            "key": [shifted(heads.kv, self.heads)],
            "value": [shifted(heads.kv, self.heads + self.kv_heads)],
        }

    def _by_kv_head(self, heads: RankHeads) -> dict[str, list[range]]:
        queries = self.queries_per_kv_head
        stride = queries + 2  # a KV head's queries, its key and its value
        kv_head_and_offset = [divmod(head, queries) for head in heads.query]
        places = {
            "query": [kv * stride + offset for kv, offset in kv_head_and_offset],
            "key": [kv * stride + queries for kv in heads.kv],
            "value": [kv * stride + queries + 1 for kv in heads.kv],
        }
        return {key: [range(place, place + 1) for place in own] for key, own in places.items()}
