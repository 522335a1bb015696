"""How a model divides among any number of ranks, up to its number of heads."""

from dataclasses import dataclass

from shard.architecture.spec import ModelSpec


@dataclass(frozen=True)
class RankShare:
    """One rank's part. All its KV heads serve equally many of its query heads."""

    rank: int
    heads: range
    kv_heads: range
    mlp: range
    vocab: range
    tower: range  # whole layers of the vision tower, whose heads need not divide
    is_last: bool


def divide(whole: range, parts: int, unit: int = 1) -> list[range]:
    """Consecutive parts that differ by at most one unit, the larger ones first."""
    unit = unit if len(whole) >= parts * unit else 1
    size, extra = divmod(-(-len(whole) // unit), parts)
    edges = [(index * size + min(index, extra)) * unit for index in range(parts + 1)]
    return [whole[edges[index] : edges[index + 1]] for index in range(parts)]


def rank_shares(spec: ModelSpec, ranks: int) -> list[RankShare]:
    group = spec.heads // spec.kv_heads
    if ranks <= spec.kv_heads:
        heads = [(range(kv.start * group, kv.stop * group), kv) for kv in divide(range(spec.kv_heads), ranks)]
    else:  # several ranks hold copies of one KV head, and divide its query heads
        heads = [
            (queries, range(kv, kv + 1))
            for kv, holders in enumerate(divide(range(ranks), spec.kv_heads))
            for queries in divide(range(kv * group, (kv + 1) * group), len(holders))
        ]
    # Multiples of 16 keep matrix products on the tensor cores.
    mlp, vocab = divide(range(spec.mlp_size), ranks, 16), divide(range(spec.vocab_size), ranks, 16)
    tower = divide(range(spec.vision.layers if spec.vision else 0), ranks)
    return [
        RankShare(rank, *heads[rank], mlp[rank], vocab[rank], tower[rank], rank == ranks - 1) for rank in range(ranks)
    ]
