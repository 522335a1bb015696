"""Models that transformers computes around our paged attention, and what keeps a model off that route."""

import pytest
from transformers import masking_utils
from transformers.models.olmo2 import modeling_olmo2

from tests.support import checkpoints, oracle
from tests.support.local import Local, preflight

MODELS = {
    "mixtral": {"num_local_experts": 4, "sliding_window": 11, "num_experts_per_tok": 2},
    "minimax_m2": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "rotary_dim": 8},
    "gpt_neox": {"num_key_value_heads": 6},
    "olmo2": {},
    "apertus": {},  # it has scalar buffers
    "vaultgemma": {"head_dim": 16, "sliding_window": 11},  # with soft caps, and the root of its width in a buffer
}
QUICK = ("mixtral", "vaultgemma")


@pytest.mark.parametrize(
    "family", [name if name in QUICK else pytest.param(name, marks=pytest.mark.long) for name in MODELS]
)
def test_logits_match_on_our_attention(tmp_path, family):
    folder = checkpoints.make(tmp_path, family, **MODELS[family])
    for backend in ("cpu", "sdpa"):
        local = Local(folder, {"shards.backend": backend, "shards.max_step_tokens": 20})
        assert not local.runner.model.keeps_own_cache
        oracle.assert_logits(folder, [local])
    assert "with a paged cache and batching, but without tensor parallelism" in local.plan.notes[0]
    prompts = oracle.random_prompts([50, 3, 9])
    for prompt, output in zip(prompts, local.generate(prompts), strict=True):
        oracle.assert_greedy(folder, prompt, output.tokens, output.logprobs)


def test_a_mask_that_only_bites_on_long_sequences_is_seen(tmp_path, monkeypatch):
    folder = checkpoints.make(tmp_path, "olmo2")
    monkeypatch.setattr(masking_utils, "causal_mask_function", lambda _, __, q, k: (k <= q) & (k // 900 == q // 900))
    assert "own cache, because its attention has a mask of its own" in preflight(folder).plan.notes[0]


def test_a_layer_that_asks_the_cache_for_its_position_is_seen(tmp_path):
    without_chunks = {"layer_types": ["full_attention"] * 2, "no_rope_layers": [1, 0], "head_dim": 16}
    folder = checkpoints.make(tmp_path, "llama4_text", num_local_experts=2, intermediate_size_mlp=32, **without_chunks)
    assert "own cache, because its layers take their positions from the cache" in preflight(folder).plan.notes[0]


def test_a_model_that_fails_the_paged_trial_keeps_its_own_cache(tmp_path, monkeypatch, caplog):
    attend = modeling_olmo2.eager_attention_forward

    def with_sharper_scores(*arguments, scaling, **options):
        return attend(*arguments, scaling=4 * scaling, **options)

    monkeypatch.setattr(modeling_olmo2, "eager_attention_forward", with_sharper_scores)
    folder = checkpoints.make(tmp_path, "olmo2")
    local = Local(folder)
    assert "with pages its logits are off" in caplog.text
    prompts = oracle.random_prompts([30, 3])
    for prompt, output in zip(prompts, local.generate(prompts, max_tokens=4), strict=True):
        oracle.assert_greedy(folder, prompt, output.tokens, output.logprobs)


def test_the_context_ends_where_longrope_would_change_its_factors(tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8, "original_max_position_embeddings": 512}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    plan = preflight(checkpoints.make(tmp_path, "olmo2", rope_parameters=rope)).plan
    assert plan.max_context == 512
