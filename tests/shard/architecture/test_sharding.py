from hypothesis import given
from hypothesis import strategies as st

from shard.architecture.families import read_spec
from shard.architecture.sharding import rank_shares
from tests.support.hardware import shape


@given(
    kv_heads=st.integers(1, 9),
    group=st.integers(1, 9),
    mlp=st.integers(81, 999),
    vocab=st.integers(81, 999),
    data=st.data(),
)
def test_the_shares_cover_the_model_once(kv_heads, group, mlp, vocab, data):
    heads = kv_heads * group
    parts = rank_shares(
        read_spec(shape("llama", 8 * heads, mlp, 1, heads, kv_heads, vocab, 64)), data.draw(st.integers(1, heads))
    )
    for name, whole in (("heads", heads), ("mlp", mlp), ("vocab", vocab)):
        assert [item for part in parts for item in getattr(part, name)] == list(range(whole))
        assert all(getattr(part, name) for part in parts)
    for part in parts:
        local_group = len(part.heads) // len(part.kv_heads)
        assert [part.kv_heads[index // local_group] for index in range(len(part.heads))] == [
            head // group for head in part.heads
        ]
