"""How a cache is divided among pages, window pages and states."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shard.architecture.cache import KvCacheSpec, StateSpec
from shard.architecture.cache_layout import SPARE_STATES, CacheLayout
from shard.batch import pages_for

GIB = 1 << 30
MODELS = {
    "llama": (KvCacheSpec(8, 128),) * 32,
    "mistral": (KvCacheSpec(8, 128, 4096),) * 32,
    "gemma2": (KvCacheSpec(8, 256, 4096), KvCacheSpec(8, 256)) * 21,
    "qwen2": (KvCacheSpec(4, 128, 4096),) * 20 + (KvCacheSpec(4, 128),) * 8,
    "gemma4": (KvCacheSpec(16, 256, 1024),) * 50 + (KvCacheSpec(4, 512),) * 10,
    "gpt_oss": (KvCacheSpec(8, 64, 128), KvCacheSpec(8, 64)) * 18,
    "qwen3_5": (StateSpec(48 * 128 * 128),) * 48 + (KvCacheSpec(4, 256),) * 16,
}
each_model = pytest.mark.parametrize("model", MODELS)
TOKENS = st.integers(1, 3000) | st.integers(1, 3_000_000)


def layout_of(model, seats=128, page_size=16, context=262_144):
    return CacheLayout(MODELS[model], 2, seats, 2048, context, page_size)


@each_model
@settings(max_examples=20)
@given(tokens=TOKENS, seats=st.integers(1, 128), page_size=st.sampled_from([16, 256]))
def test_the_bytes_are_those_that_are_allocated_and_one_sequence_fits(model, tokens, seats, page_size):
    layout = layout_of(model, seats, page_size)
    planned = layout.bytes_for(tokens)
    assert planned < layout.bytes_for(tokens + 8)
    assert layout.tokens_in(planned - 1) < tokens <= layout.tokens_in(planned)
    assert layout.bytes_for(layout.tokens_in(planned)) == planned

    size = layout.size_for(tokens)
    paged = [cache for cache in layout.caches if isinstance(cache, KvCacheSpec)]
    allocated = sum(size.of(cache) * page_size * cache.elements_per_token * 2 for cache in paged)
    allocated += (size.states + SPARE_STATES) * layout.bytes_per_state
    assert 0 <= allocated - planned < page_size * layout.bytes_per_token
    assert size.window_pages >= min(size.pages, pages_for(layout.window + 2048, page_size) + 1)
    assert bool(size.states) == (model == "qwen3_5")


@pytest.mark.parametrize("model", ["llama", "mistral", "gemma2", "qwen2"])
@pytest.mark.parametrize("tokens", [512, 50_000, 2_000_000])
def test_a_long_window_never_runs_fewer_sequences_than_pages_for_all_layers_would(model, tokens):
    layout = layout_of(model)
    assert layout.size_for(tokens).window_pages * 16 >= min(tokens, 128 * (4096 + 16) + 2048)
    assert layout.bytes_for(tokens) <= tokens * layout.bytes_per_token


def test_gemma_4_has_its_whole_context_in_a_fifth_of_the_bytes_and_still_runs_many():
    layout = layout_of("gemma4")
    assert layout.bytes_for(262_144) < 262_144 * layout.bytes_per_token / 5
    assert layout.size_for(262_144).window_pages * 16 > 24 * 1024


def test_a_short_context_gives_the_windows_what_long_sequences_would_have_had():
    layout = layout_of("gemma4", context=2048)
    size = layout.size_for(layout.tokens_in(40 * GIB))
    assert size.window_pages == size.pages
    assert size.pages * 16 == pytest.approx(40 * GIB / layout.bytes_per_token, abs=16)


def test_states_grow_with_the_cache_up_to_a_few_for_each_seat():
    layout = layout_of("qwen3_5", seats=16)
    assert [layout.size_for(tokens).states for tokens in (512, 65_536, 262_144)] == [7, 28, 48]
    assert layout.tokens_in(GIB) == 0


def test_a_model_with_only_states_has_one_for_each_seat_and_any_context():
    layout = CacheLayout((StateSpec(1000),), 2, seats=8, step_tokens=240, max_context=4096)
    assert layout.size_for(100).states == 8
    assert layout.tokens_in(layout.bytes_for(0) - 1) == 0
    assert layout.tokens_in(layout.bytes_for(0)) > 1_000_000
