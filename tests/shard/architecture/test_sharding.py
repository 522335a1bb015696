import pytest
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


@given(count=st.integers(81, 30000), ranks=st.integers(1, 81), cut_unit=st.sampled_from([1, 16, 48, 128, 256]))
def test_the_ranks_cover_the_features_once_and_about_evenly(count, ranks, cut_unit):
    parts = [share.features(count) for share in rank_shares(ranks, cut_unit)]
    assert joined(parts) == list(range(count))
    assert all(parts)
    assert max(map(len, parts)) <= max(1.05 * count / ranks, count / ranks + 16)


@pytest.mark.parametrize(
    ("count", "ranks", "sizes"),
    [
        (18944, 3, [6400, 6272, 6272]),  # whole groups
        (640, 2, [320, 320]),  # whole groups would give 384 and 256
        (168, 2, [96, 72]),
    ],
)
def test_ranks_cut_between_groups_unless_that_is_unfair(count, ranks, sizes):
    assert [len(share.features(count)) for share in rank_shares(ranks, cut_unit=128)] == sizes
