from hypothesis import given
from hypothesis import strategies as st

from shard.architecture.layers.attention import AttentionSpec
from shard.architecture.sharding import rank_shares


def joined(ranges):
    return [item for each in ranges for item in each]


@given(kv_heads=st.integers(1, 9), group=st.integers(1, 9), data=st.data())
def test_the_ranks_cover_the_heads_once_and_each_query_keeps_its_kv_head(kv_heads, group, data):
    attention = AttentionSpec(kv_heads * group, kv_heads, head_dim=8)
    ranks = data.draw(st.integers(1, attention.max_ranks))
    parts = [attention.heads_of(share) for share in rank_shares(ranks)]
    assert joined(part.query for part in parts) == list(range(attention.heads))
    for part in parts:
        assert part.query
        local_group = len(part.query) // len(part.kv)
        as_the_kernels_pair_them = [part.kv[index // local_group] for index in range(len(part.query))]
        assert as_the_kernels_pair_them == [head // group for head in part.query]


@given(units=st.integers(81, 999), ranks=st.integers(1, 81), cut_unit=st.sampled_from([1, 8, 24, 128]))
def test_the_ranks_cover_the_features_once_and_cut_only_where_the_format_allows(units, ranks, cut_unit):
    parts = [share.features(units * cut_unit) for share in rank_shares(ranks, cut_unit)]
    assert joined(parts) == list(range(units * cut_unit))
    assert all(parts)
    assert all(part.start % cut_unit == 0 for part in parts)
