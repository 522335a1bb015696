"""Tiny configs with the structure of the published models, and random checkpoints of them."""

import copy

import pytest
import torch

from tests.support import checkpoints

SLIDING = "sliding_attention"
FULL = "full_attention"
LINEAR = "linear_attention"

_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 128.0, "original_max_position_embeddings": 32}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.4, "logits_scaling": 2.0}
_QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_QWEN3_5 = {
    "num_hidden_layers": 4,
    "layer_types": [LINEAR, LINEAR, FULL, LINEAR],
    "head_dim": 32,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 1, 1]},
}
_GEMMA = {"num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL], "sliding_window": 11, "head_dim": 16}
_GEMMA4 = {
    **_GEMMA,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 9.0,
    "pad_token_id": 0,
}
_VALUES_ARE_KEYS = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_DEEPSEEK_EXPERTS = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
}
_LATENT = {
    "num_key_value_heads": 6,
    "q_lora_rank": 64,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
}
_QWEN_VL_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 2, 2]}}

# By a name of our own: the model_type, and what differs from `checkpoints.SHAPE`.
TEXT_MODELS = {
    "qwen3_moe": (
        "qwen3_moe",
        {**_QWEN_EXPERTS, "num_hidden_layers": 3, "mlp_only_layers": [1], "norm_topk_prob": True, "head_dim": 32},
    ),
    "granite": ("granite", {**_GRANITE, "tie_word_embeddings": True}),
    "granitemoe": ("granitemoe", {**_GRANITE, "num_local_experts": 5, "intermediate_size": 64}),
    "granite4": (
        "granitemoehybrid",
        {
            **_GRANITE,
            "layer_types": ["attention"] * 2,
            "position_embedding_type": "rope",
            "num_local_experts": 0,
            "shared_intermediate_size": 64,
            "mamba_n_heads": 6,
        },
    ),
    "ministral3": (
        "ministral3",
        {
            "head_dim": 16,
            "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5},
        },
    ),
    "gemma3": (
        "gemma3_text",
        {**_GEMMA, "query_pre_attn_scalar": 20, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4_31b": ("gemma4_text", {**_GEMMA4, **_VALUES_ARE_KEYS}),
    "gemma4_26b": (
        "gemma4_text",
        {
            **_GEMMA4,
            **_VALUES_ARE_KEYS,
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 64,
        },
    ),
    "gemma4_e4b": (
        "gemma4_text",
        {
            **_GEMMA4,
            "num_hidden_layers": 5,
            "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": checkpoints.VOCAB,
        },
    ),
    "gemma4_12b": ("gemma4_unified_text", {**_GEMMA, **_VALUES_ARE_KEYS, "global_head_dim": 32}),
    "qwen3_5": ("qwen3_5_text", _QWEN3_5),
    "qwen3_5_moe": ("qwen3_5_moe_text", {**_QWEN3_5, **_QWEN_EXPERTS, "shared_expert_intermediate_size": 32}),
    "gpt_oss": (
        "gpt_oss",
        {
            "head_dim": 16,
            "sliding_window": 11,
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "intermediate_size": 96,
            "rope_parameters": {**_YARN, "truncate": False},
        },
    ),
    "deepseek_v3": (
        "deepseek_v3",
        {
            **_DEEPSEEK_EXPERTS,
            **_LATENT,
            "n_group": 4,
            "topk_group": 2,
            "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
        },
    ),
    "glm4_moe": ("glm4_moe", {**_DEEPSEEK_EXPERTS, "head_dim": 32, "use_qk_norm": True, "attention_bias": True}),
    "glm4_moe_lite": ("glm4_moe_lite", {**_DEEPSEEK_EXPERTS, **_LATENT}),
}
# The language models that transformers has only beside a tower.
INNER_MODELS = {
    "qwen2_5_vl": ("qwen2_5_vl_text", _QWEN_VL_ROPE),
    "qwen3_vl": ("qwen3_vl_text", {**_QWEN_VL_ROPE, "head_dim": 16}),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", {**_QWEN_VL_ROPE, **_QWEN_EXPERTS}),
}


def cases(*quick):
    """Every text model as a test's parameter. All but these are left to the long tests."""
    return [name if name in quick else pytest.param(name, marks=pytest.mark.long) for name in TEXT_MODELS]


def randomized(model):
    """No weight or stored buffer keeps a neutral value, which would hide a mix-up."""
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if name.endswith("A_log"):
            tensor.uniform_(-3, 1)  # from a long memory to a short one
        elif name.endswith("scalar"):
            tensor.uniform_(0.5, 0.9)
        elif tensor.ndim == 1:
            tensor.normal_(float(name.endswith(("weight", "scale"))), 0.3)
        else:
            tensor.normal_(0, 0.15)
    return model


def make(folder, name, *, stacked=False, **overrides):
    """Experts are stored as they are published, or with `stacked` as transformers keeps them in memory."""
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model_type, options = TEXT_MODELS[name]
    config = transformers.AutoConfig.for_model(
        model_type, **copy.deepcopy({**checkpoints.SHAPE, **options, **overrides})
    )
    model = randomized(transformers.AutoModelForCausalLM.from_config(config))
    model.to(torch.bfloat16).save_pretrained(folder, save_original_format=not stacked)
    checkpoints.write_tokenizer(folder)
    return folder
