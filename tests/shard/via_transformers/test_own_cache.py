"""Models that keep transformers' own cache, against its pass without one."""

import pytest
import torch
import transformers
from transformers.models.olmo2.modeling_olmo2 import Olmo2MLP

from shard.architecture.cache import CacheSize, KvCacheSpec, StateSpec
from shard.batch import Batch
from shard.via_transformers import own_cache, trial
from shard.via_transformers.own_cache import Feeding
from shard_kernels.page_table import Span
from shard_proto.child import Fault
from tests.support import checkpoints, oracle
from tests.support.local import Local

SPARSE = {
    "num_key_value_heads": 6,
    "kv_lora_rank": 24,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
    # With few heads, many keys would tie at a score of 0.
    "index_topk": 12,
    "index_head_dim": 16,
    "index_n_heads": 24,
    "first_k_dense_replace": 1,
}
MAMBA2 = {"mamba_n_heads": 12, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
MODELS = {
    "nemotron_h": {
        "hybrid_override_pattern": "ME*M",
        "num_hidden_layers": 4,
        "head_dim": 16,
        "chunk_size": 8,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 8,
        "n_routed_experts": 4,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 32,
    },
    "deepseek_v32": SPARSE,
    "glm_moe_dsa": SPARSE | {"indexer_types": ["full", "shared"]},
    "llama4_text": {
        "attention_chunk_size": 16,
        "floor_scale": 8,
        "no_rope_layers": [1, 0],
        "head_dim": 16,
        "num_local_experts": 2,
        "intermediate_size_mlp": 32,
    },
    "bloom": {},
    "bamba": MAMBA2 | {"attn_layer_indices": [1]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 8, "intermediate_size": 192},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 96, "attention_window_size": 11},
    "rwkv": {},
    "openai-gpt": {},
}
QUICK = ("nemotron_h", "deepseek_v32")
FEEDINGS = {"mamba": Feeding.FIRST_CHUNK, "recurrent_gemma": Feeding.FIRST_CHUNK, "openai-gpt": Feeding.RECOMPUTING}
TOO_SMALL_FOR_ALL = {"shards.cache_tokens": 112, "model.max_context": 112, "shards.max_step_tokens": 20}


def make(folder, family):
    return checkpoints.make(folder, family, **MODELS[family])


@pytest.mark.parametrize(
    "family", [name if name in QUICK else pytest.param(name, marks=pytest.mark.long) for name in MODELS]
)
def test_sequences_match_side_by_side_and_through_a_preemption(tmp_path, family):
    folder = make(tmp_path, family)
    local = Local(folder, TOO_SMALL_FOR_ALL)
    assert local.runner.model.feeding is FEEDINGS.get(family, Feeding.CHUNKS)
    assert "sequences take turns, without a prefix cache" in local.plan.notes[0]
    oracle.assert_logits(folder, [local])
    prompts = oracle.random_prompts([45, 45, 13])
    for prompt, output in zip(prompts, local.generate(prompts, max_tokens=8), strict=True):
        oracle.assert_greedy(folder, prompt, output.tokens, output.logprobs)
    assert local.totals["preemptions"]
    assert not local.totals["reused"]


@pytest.mark.long
@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
def test_dense_attention_would_differ_only_past_index_topk(tmp_path, family):
    folder = make(tmp_path, family)
    (prompt,) = oracle.random_prompts([75])
    dense = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, index_topk=len(prompt))
    with torch.inference_mode():
        expected = dense(torch.tensor([prompt])).logits[0]
    served = Local(folder).run(Batch.of(prompt, [Span(0, len(prompt), range(5))], range(len(prompt))))
    errors = (served - expected).abs().amax(1) / expected.abs().max()
    assert errors[: SPARSE["index_topk"]].max() < 2e-4
    assert errors[SPARSE["index_topk"] :].median() > 0.05


def test_long_chunks_are_cut_into_pieces_and_every_layer_is_progress(tmp_path, monkeypatch):
    monkeypatch.setattr(own_cache, "_LONGEST_PIECE", 7)
    folder = make(tmp_path, "bloom")
    local = Local(folder)
    (prompt,) = oracle.random_prompts([20])
    work = local.progress.work
    logits = local.run(Batch.of([5, 6, *prompt], [Span(0, 2, [0]), Span(0, 20, [1, 2])], [12, 13, 21]))
    assert torch.allclose(logits, oracle.logits(folder, tuple(prompt), 20)[[10, 11, 19]], atol=1e-3)
    assert local.progress.work - work >= (1 + 3) * checkpoints.SHAPE["num_hidden_layers"]

    local.runner.model.release(1)
    with pytest.raises(RuntimeError, match="seat 1 has cached 0 tokens, but its span starts at 20"):
        local.run(Batch.of([5, 6], [Span(2, 1, [0]), Span(20, 1, [1, 2])], [1]))


@pytest.mark.long
def test_a_restarted_state_is_found_even_if_its_error_passes_for_noise(tmp_path, monkeypatch):
    monkeypatch.setitem(trial._TOLERANCE, torch.float32, 1e9)
    assert Local(make(tmp_path, "mamba")).runner.model.feeding is Feeding.FIRST_CHUNK


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "caches"),
    [
        ("deepseek_v32", [KvCacheSpec(1, 2 * (24 + 8 + 16), has_values=False)]),  # a latent and the indexer's key
        ("glm_moe_dsa", [KvCacheSpec(1, 2 * (24 + 8) + 16, has_values=False)]),  # one layer shares the choice
        ("llama4_text", [KvCacheSpec(1, 64, window=16, has_values=False), KvCacheSpec(1, 64, has_values=False)]),
        ("mamba", [StateSpec(2 * 192 * (8 + 4))]),  # the state, and the inputs of the convolution
    ],
)
def test_caches_are_counted_as_transformers_keeps_them(tmp_path, family, caches):
    assert Local(make(tmp_path, family)).runner.model.caches == caches


@pytest.mark.long
def test_a_model_that_mixes_tokens_outside_its_cache_is_recomputed(tmp_path, monkeypatch, caplog):
    forward = Olmo2MLP.forward
    monkeypatch.setattr(Olmo2MLP, "forward", lambda self, x: forward(self, x.cumsum(1)))
    folder = checkpoints.make(tmp_path, "olmo2")
    oracle.assert_logits(folder, [Local(folder)])
    assert "from its start for every token" in caplog.text


def test_a_model_that_sees_ahead_is_refused(tmp_path, monkeypatch):
    forward = Olmo2MLP.forward
    monkeypatch.setattr(Olmo2MLP, "forward", lambda self, x: forward(self, x.flip(1)))
    with pytest.raises(Fault, match="it does not work as a causal model"):
        Local(checkpoints.make(tmp_path, "olmo2"))


@pytest.mark.long
def test_a_hybrid_runs_in_the_16_bits_of_a_gpu(tmp_path):
    folder = make(tmp_path, "bamba")
    local = Local(folder, {"shards.backend": "sdpa", "model.dtype": "bfloat16"})
    assert local.runner.model.feeding is Feeding.CHUNKS
    oracle.assert_logits(folder, [local], tolerance=0.1)


@pytest.mark.long
def test_the_made_up_sequences_of_a_warm_up_leave_no_state(tmp_path):
    local = Local(make(tmp_path, "lfm2"))
    with torch.inference_mode():
        local.runner.allocate(CacheSize(pages=1, window_pages=1, states=0))
    assert local.run(Batch.of([0] * 3, [Span(0, 1, [0])] * 3, range(3))).isfinite().all()
    assert not local.runner.model._memories
