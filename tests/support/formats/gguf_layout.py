"""The keys, names and layouts that llama.cpp's converter gives a checkpoint. Its experts must be saved stacked."""

import re

import gguf
import numpy as np

ARCHITECTURES = {  # where they are not the model_type
    "deepseek_v3": "deepseek2",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "glm4_moe": "glm4moe",
    "glm4_moe_lite": "deepseek2",
    "gpt_bigcode": "starcoder",
    "gpt_oss": "gpt-oss",
    "granitemoehybrid": "granite",
    "ministral3": "mistral3",
    "mistral": "llama",
    "mixtral": "llama",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_5_text": "qwen35",
    "qwen3_moe": "qwen3moe",
}
_PAIRED = ("llama", "internlm2", "mistral3", "granite", "granitemoe")
_WITH_WINDOW = ("gemma2", "gemma3", "gemma4", "phi3", "gpt-oss")
_ADDS_ONE_TO_NORMS = ("gemma2", "gemma3", "qwen35", "qwen35moe")
# Each key that is just copied, and its names in config.json.
_COPIED = {
    "context_length": "n_positions max_position_embeddings",
    "embedding_length": "n_embd hidden_size",
    "block_count": "n_layer num_hidden_layers",
    "feed_forward_length": "n_inner intermediate_size",
    "attention.head_count": "n_head num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon norm_epsilon",
    "attention.scale": "attention_multiplier",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_count": "num_local_experts num_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size shared_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "first_k_dense_replace",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
# The tensors of a layer that the library's map does not know by these names.
_RENAMED = {
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
    "layer_scalar": "layer_output_scale.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "router.scale": "ffn_gate_inp.scale",
    "self_attn.sinks": "attn_sinks.weight",
}


def model_keys(config, architecture):
    keys = {}
    for key, names in _COPIED.items():
        keys[key] = next((config[name] for name in names.split() if config.get(name) is not None), None)
    if architecture in _WITH_WINDOW:
        keys["attention.sliding_window"] = config.get("sliding_window")
    keys |= _rope_keys(config.get("rope_parameters") or {})
    keys |= _own_keys(config, architecture)
    return {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}


def _rope_keys(parameters):
    rope = parameters.get("full_attention", parameters)
    keys = {
        "rope.freq_base": rope.get("rope_theta"),
        "rope.freq_base_swa": parameters.get("sliding_attention", {}).get("rope_theta"),
        "attention.temperature_scale": rope.get("llama_4_scaling_beta"),
    }
    if rope.get("rope_type") in ("linear", "yarn"):
        keys["rope.scaling.type"] = rope["rope_type"]
        keys["rope.scaling.factor"] = rope["factor"]
        keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
        keys["rope.scaling.yarn_log_multiplier"] = rope.get("mscale_all_dim")
    return keys


def _own_keys(config, architecture):
    rope = config.get("rope_parameters") or {}
    keys = {}
    if "n_embd" in config:
        keys["feed_forward_length"] = config["n_inner"] or 4 * config["n_embd"]
        keys["attention.head_count_kv"] = 1 if config.get("multi_query") else None
    if "partial_rotary_factor" in rope:
        head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        keys["rope.dimension_count"] = int(rope["partial_rotary_factor"] * head_dim)
    if config["model_type"] == "granitemoehybrid":
        keys["attention.head_count_kv"] = [config["num_key_value_heads"]] * config["num_hidden_layers"]
    if "linear_value_head_dim" in config:
        keys["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    if architecture == "gpt-oss":
        keys["expert_feed_forward_length"] = config["intermediate_size"]
    if "n_routed_experts" in config:
        keys["expert_weights_norm"] = config["norm_topk_prob"]
        keys["expert_gating_func"] = None if config["model_type"] == "glm4_moe_lite" else 2
    if architecture == "deepseek2":
        keys |= _latent_keys(config)
    if architecture == "gemma4":
        keys |= _gemma4_keys(config)
    return keys


def _latent_keys(config):
    mscale = config["rope_parameters"].get("mscale_all_dim")
    return {
        "attention.head_count_kv": 1,
        "attention.key_length": config["kv_lora_rank"] + config["qk_rope_head_dim"],
        "attention.value_length": config["kv_lora_rank"],
        "attention.key_length_mla": config["qk_nope_head_dim"] + config["qk_rope_head_dim"],
        "attention.value_length_mla": config["v_head_dim"],
        "rope.dimension_count": config["qk_rope_head_dim"],
        "rope.scaling.yarn_log_multiplier": mscale and mscale / 10,
    }


def _gemma4_layers(config):
    """Each layer's config. The last is a full one."""
    own = {int(index): values for index, values in config["per_layer_config"].items()}
    return [config | own.get(index, {}) for index in range(config["num_hidden_layers"])]


def _gemma4_keys(config):
    layers = _gemma4_layers(config)
    keys = {
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config["layer_types"]],
        "attention.head_count_kv": [layer["num_key_value_heads"] for layer in layers],
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys[key] = layers[-1]["head_dim"]
        keys[f"{key}_swa"] = config["head_dim"]
    if config["use_double_wide_mlp"]:
        sharing = config["num_kv_shared_layers"]
        size = config["intermediate_size"]
        keys["feed_forward_length"] = [size] * (len(layers) - sharing) + [2 * size] * sharing
    return keys


def extra_tensors(config, architecture):
    if architecture != "gemma4":
        return {}
    pairs = _gemma4_layers(config)[-1]["head_dim"] // 2
    turning = int(pairs * config["rope_parameters"]["full_attention"]["partial_rotary_factor"])
    return {"rope_freqs.weight": np.float32([1] * turning + [1e30] * (pairs - turning))}


def stored_values(name, values, architecture):
    """The few tensors whose numbers change."""
    if name.endswith(".ssm_a"):
        return -np.exp(values)
    if architecture in _ADDS_ONE_TO_NORMS and name.endswith("norm.weight") and ".ssm_norm." not in name:
        return values + 1
    return values


def rearranged(arrays, config, architecture):
    """By GGUF's names. It only moves elements, so it can be given their indices."""
    mapped_as = "llama" if architecture in _PAIRED else architecture
    (arch,) = (each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == mapped_as)
    names = gguf.get_tensor_name_map(arch, 8)
    stored = {}
    for old_name, array in arrays.items():
        in_layer = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", old_name)
        if in_layer and (own := _taken_apart(in_layer[2], array, config, architecture)):
            stored |= {f"blk.{in_layer[1]}.{name}": each for name, each in own.items()}
        else:
            stored[names.get_name(old_name, try_suffixes=(".weight", ".bias"))] = array
    return {name: _reordered(name, array, config, architecture) for name, array in stored.items()}


def _taken_apart(name, array, config, architecture):
    """What becomes of a layer's tensor, unless the library's map tells."""
    if name in _RENAMED:
        return {_RENAMED[name]: array}
    if name == "self_attn.kv_b_proj.weight":
        by_head = array.reshape(config["num_attention_heads"], -1, array.shape[1])
        keys, values = np.split(by_head, [config["qk_nope_head_dim"]], axis=1)
        return {"attn_k_b.weight": keys.swapaxes(1, 2), "attn_v_b.weight": values}
    if name.startswith("shared_mlp."):
        suffix = "_shexp.weight" if config["num_local_experts"] else ".weight"
        matrices = ("gate", "up") if "input" in name else ("down",)
        return dict(zip([f"ffn_{each}{suffix}" for each in matrices], np.split(array, len(matrices)), strict=True))
    if "experts." not in name or "shared_" in name:
        return {}

    suffix = "_exps.bias" if name.endswith("bias") else "_exps.weight"
    if architecture == "gpt-oss" and array.ndim == 3:
        array = array.swapaxes(1, 2)
    if "down_proj" in name:
        return {f"ffn_down{suffix}": array}
    if architecture == "gemma4":
        return {f"ffn_gate_up{suffix}": array}
    gate, up = (array[:, ::2], array[:, 1::2]) if architecture == "gpt-oss" else np.split(array, 2, axis=1)
    return {f"ffn_gate{suffix}": gate, f"ffn_up{suffix}": up}


def _reordered(name, array, config, architecture):
    module = name.split(".")[2] if name.startswith("blk.") else ""
    if architecture == "gpt2" and module:
        return array.T
    if architecture in _PAIRED and module in ("attn_q", "attn_k"):
        heads = config["num_attention_heads" if module == "attn_q" else "num_key_value_heads"]
        return array.reshape(heads, 2, -1, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
    if "linear_num_key_heads" not in config:
        return array

    key_heads = config["linear_num_key_heads"]
    value_heads = config["linear_num_value_heads"]

    def in_rounds(rows):
        return rows.reshape(key_heads, value_heads // key_heads, -1).swapaxes(0, 1).reshape(rows.shape)

    if module in ("attn_qkv", "ssm_conv1d"):
        queries_and_keys, values = np.split(array.squeeze(), [2 * key_heads * config["linear_key_head_dim"]])
        return np.concatenate([queries_and_keys, in_rounds(values)])
    if module in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
        return in_rounds(array)
    return in_rounds(array.T).T if module == "ssm_out" else array
