"""The families with experts, recurrence, latents or uneven layers, past their windows and across chunks."""

import pytest

from tests.support import checkpoints, oracle
from tests.support.families import tiny
from tests.support.local import Local, preflight
from tests.support.ranks import local_ranks

# One of each kind of part is in the quick suite.
CASES = tiny.cases("gemma4_26b", "gemma4_e4b", "qwen3_5_moe", "gpt_oss", "deepseek_v3")


@pytest.mark.parametrize("name", tiny.TEXT_MODELS)
def test_one_rank(family, name):
    local = Local(family(name))
    assert not local.plan.notes  # every tensor has a use, and the route is the native one
    oracle.assert_logits(family(name), [local])


@pytest.mark.parametrize("name", CASES)
def test_two_ranks(family, name, monkeypatch):
    oracle.assert_logits(family(name), local_ranks(family(name), 2, monkeypatch))


@pytest.mark.long
@pytest.mark.parametrize("name", tiny.TEXT_MODELS)
def test_three_ranks_and_the_torch_path(family, name, monkeypatch):
    oracle.assert_logits(family(name), [Local(family(name), {"shards.backend": "sdpa"})])
    oracle.assert_logits(family(name), local_ranks(family(name), 3, monkeypatch))


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_moe", {"norm_topk_prob": False, "decoder_sparse_step": 3, "mlp_only_layers": []}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 11}),
        ("granite4", {"num_local_experts": 4, "position_embedding_type": "nope"}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "n_shared_experts": 2}),
        ("deepseek_v3", {"attention_bias": True, "norm_topk_prob": False, "q_lora_rank": 32}),
        ("gemma4_e4b", {"attention_k_eq_v": True, "num_global_key_value_heads": 3, "attention_bias": True}),
        ("qwen3_5", {"attention_bias": True, "linear_conv_kernel_dim": 2, "tie_word_embeddings": True}),
    ],
)
def test_less_common_settings(tmp_path, monkeypatch, name, options):
    folder = tiny.make(tmp_path, name, **options)
    oracle.assert_logits(folder, local_ranks(folder, 2, monkeypatch))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (
            "gemma3",
            {
                "layer_types": ...,
                "sliding_window_pattern": 3,
                "rope_parameters": ...,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            },
        ),
        ("gemma4_31b", {"per_layer_config": ..., "global_head_dim": 32, "num_global_key_value_heads": 1}),
        ("qwen3_5", {"layer_types": ..., "full_attention_interval": 3}),
        ("qwen3_moe", {"num_local_experts": ..., "num_experts": 6}),
        ("gpt_oss", {"layer_types": ...}),
        ("deepseek_v3", {"model_type": "kimi_k2"}),
    ],
)
def test_a_config_as_its_makers_publish_it(family, tmp_path, name, changes):
    checkpoints.edit_json(checkpoints.copy(family(name), tmp_path) / "config.json", **changes)
    oracle.assert_logits(family(name), [Local(tmp_path)])


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("deepseek_v3", "model.layers.3.eh_proj.weight"),
        ("qwen3_5", "mtp.fc.weight"),
        ("gemma4_e4b", "model.layers.4.self_attn.k_proj.weight"),
    ],
)
def test_tensors_that_are_published_but_never_used_get_no_note(family, tmp_path, name, extra):
    def add(tensors):
        return tensors | dict.fromkeys([extra, "model.layers.0.stray.weight"], tensors["model.norm.weight"])

    (note,) = preflight(checkpoints.edit_tensors(checkpoints.copy(family(name), tmp_path), add)).plan.notes
    assert note.endswith("ignored: model.layers.0.stray.weight")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 7}, "chooses 7 experts for each token, of only 6"),
        ("deepseek_v3", {"n_group": 5}, "the best 2 of 5 groups of experts"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("qwen3_5", {"linear_num_value_heads": 7}, "7 linear value heads, which 3 key heads do not divide"),
        ("qwen3_5", {"layer_types": ["mamba"] * 4}, "each one of full_attention, linear_attention"),
        ("gemma4_e4b", {"num_kv_shared_layers": 3}, "leaves one kind of layer without a cache"),
        ("gemma3", {"use_bidirectional_attention": True}, "this is an encoder"),
        ("gpt_oss", {"swiglu_limit": 10.0}, "swiglu_limit = 10.0, but only 7.0"),
        ("gpt_oss", {"num_local_experts": 8}, "stacks 6 experts"),
    ],
)
def test_a_config_that_does_not_add_up_is_refused(family, tmp_path, name, changes, message):
    checkpoints.edit_json(checkpoints.copy(family(name), tmp_path) / "config.json", **changes)
    assert message in " ".join(preflight(tmp_path, {"model.task": "generate"}).problems)
