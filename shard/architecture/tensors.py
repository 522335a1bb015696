"""The table of a model's parameters: it tells preflight what to expect, and the loader what to cut out."""

from collections.abc import Iterator

from shard.architecture.sharding import RankShare
from shard.architecture.spec import ModelSpec
from shard.architecture.tensor_slice import TensorSlice
from shard.architecture.vision_tensors import vision_slices

_Entries = Iterator[tuple[str, TensorSlice]]


def tensor_slices(spec: ModelSpec, share: RankShare) -> dict[str, TensorSlice]:
    """By the decoder's own names, such as "3.query.weight". A tied head has no entry."""
    names, width = spec.names, spec.hidden_size

    def table(name: str, rows: int, own: range) -> TensorSlice:
        return TensorSlice(f"{name}.weight", (rows, width), (own,), range(width))

    found = {"embedding.weight": table(names.embedding, spec.vocab_size, share.vocab)}
    if names.positions:
        found["positions.weight"] = table(names.positions, spec.max_positions, range(spec.max_positions))
    for index in range(spec.layers):
        found |= {f"{index}.{key}": cut for key, cut in _layer(spec, share, names.layer.format(index))}
    found |= _norm("final_norm", names.final_norm, width, spec.layer_norm)
    if not spec.tied:
        found["head.weight"] = table(names.head, spec.vocab_size, share.vocab)
    return found | vision_slices(spec, share)


def _norm(key: str, name: str, width: int, bias: bool) -> _Entries:
    for suffix in ("weight", "bias") if bias else ("weight",):
        yield f"{key}.{suffix}", TensorSlice(f"{name}.{suffix}", (width,), (range(width),))


def _layer(spec: ModelSpec, share: RankShare, prefix: str) -> _Entries:
    names, width, dim = spec.names, spec.hidden_size, spec.head_dim

    def linear(key: str, name: str, shape: tuple[int, int], rows: list[range], columns: range, bias: bool) -> _Entries:
        stored = shape[::-1] if names.transposed else shape
        yield f"{key}.weight", TensorSlice(f"{prefix}{name}.weight", stored, tuple(rows), columns, names.transposed)
        if bias:
            yield f"{key}.bias", TensorSlice(f"{prefix}{name}.bias", shape[:1], tuple(rows))
        if rank := spec.vision and spec.vision.adapter_rank:
            yield (
                f"{key}.narrow",
                TensorSlice(f"{prefix}{name}.Plora_A.weight", (rank, shape[1]), (range(rank),), columns),
            )
            yield (
                f"{key}.widen",
                TensorSlice(f"{prefix}{name}.Plora_B.weight", (shape[0], rank), tuple(rows), range(rank)),
            )

    for key in ("attention_norm", "attention_post_norm", "mlp_norm", "mlp_post_norm", "query_norm", "key_norm"):
        if name := getattr(names, key):
            yield from _norm(key, prefix + name, dim if key in ("query_norm", "key_norm") else width, spec.layer_norm)

    for key, (name, total, heads) in zip(("query", "key", "value"), _qkv_heads(spec, share), strict=True):
        rows = [_scaled(each, dim) for each in heads]
        yield from linear(key, name, (total * dim, width), rows, range(width), spec.qkv_bias)

    keys = ("gate", "up") if spec.gated else ("up",)
    fused = len(keys) > len(names.up)
    for index, key in enumerate(keys):
        name, offset = (names.up[0], index * spec.mlp_size) if fused else (names.up[index], 0)
        shape = (spec.mlp_size * (2 if fused else 1), width)
        yield from linear(key, name, shape, [_shifted(share.mlp, offset)], range(width), spec.mlp_bias)

    # The ranks' results are summed, so only one of them adds the bias.
    for key, name, inputs, own, bias in (
        ("output", names.output, spec.heads * dim, _scaled(share.heads, dim), spec.output_bias),
        ("down", names.down, spec.mlp_size, share.mlp, spec.mlp_bias),
    ):
        yield from linear(key, name, (width, inputs), [range(width)], own, bias and share.rank == 0)


def _qkv_heads(spec: ModelSpec, share: RankShare) -> list[tuple[str, int, list[range]]]:
    """For queries, keys and values: the tensor's name, how many heads it holds, and which are this rank's."""
    names, counts = spec.names.qkv, (spec.heads, spec.kv_heads, spec.kv_heads)
    own = (share.heads, share.kv_heads, share.kv_heads)
    if len(names) == 3:
        return [(name, count, [heads]) for name, count, heads in zip(names, counts, own, strict=True)]
    if spec.names.fused_order == "stacked":
        parts = [[_shifted(heads, sum(counts[:index]))] for index, heads in enumerate(own)]
    else:
        group = spec.heads // spec.kv_heads
        places = (
            [head + 2 * (head // group) for head in share.heads],
            [kv * (group + 2) + group for kv in share.kv_heads],
            [kv * (group + 2) + group + 1 for kv in share.kv_heads],
        )
        parts = [[range(place, place + 1) for place in each] for each in places]
    return [(names[0], sum(counts), heads) for heads in parts]


def _scaled(items: range, size: int) -> range:
    return range(items.start * size, items.stop * size)


def _shifted(items: range, offset: int) -> range:
    return range(items.start + offset, items.stop + offset)
