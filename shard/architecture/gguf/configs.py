"""Puts a file's metadata into the words of config.json, so that a family is written only once.

`common` gives what every family reads. Each other function adds to that for one family, or overrides it. It may name
another key of FAMILIES as "computed_as". Where no key tells something, these follow the published models.
"""

from typing import Any

from shard.architecture.gguf.source import MODEL_NAMES, ROPE_DIVISORS, Source
from shard.checkpoint.gguf.header import Metadata

Config = dict[str, Any]

_GEMMA2_27B_LAYERS = 46
_GEMMA3_27B_LAYERS = 62
_NEVER_TURNS = 1e20  # a frequency with a larger divisor stands for zero
_SIGMOID = 2  # as expert_gating_func
_DEEPSEEK_V3_SIZE = (61, 256)  # layers and experts


def common(source: Source, *, varies_by_layer: bool) -> Config:
    """If sizes vary by layer, it has the first layer's."""
    keys = source.keys
    embedding = source.tensors.get(f"{MODEL_NAMES.embedding}.weight")
    if embedding is None or len(embedding.shape) != 2:
        raise source.error(f"has no matrix {MODEL_NAMES.embedding}.weight, so it holds no whole model")

    def size(key: str, default: int | None) -> int:
        return source.by_layer(key, default)[0] if varies_by_layer else source.of_every_layer(key, default)

    heads = keys.count("attention.head_count")
    head_dim = source.head_dim
    return {
        "vocab_size": embedding.shape[0],
        "hidden_size": keys.count("embedding_length"),
        "intermediate_size": size("feed_forward_length", keys.get("expert_feed_forward_length")),
        "num_hidden_layers": len(source.layers),
        "num_attention_heads": heads,
        "num_key_value_heads": size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": keys.count("context_length"),
        "tie_word_embeddings": f"{MODEL_NAMES.head}.weight" not in source.tensors,
        "partial_rotary_factor": _rotary_factor(keys.count("rope.dimension_count", head_dim), head_dim),
        "rope_parameters": _rope(keys),
    }


def _rotary_factor(rotated: int, head_dim: int) -> float:
    """It is a little too large, since `read_rope` multiplies it with the head's size and then rounds down."""
    return (rotated + 0.5) / head_dim


def _rope(keys: Metadata, default_theta: float = 10000.0) -> Config:
    scaling = keys.under("rope.scaling")
    kind = scaling.text("type", "linear")
    parameters: Config = {"rope_theta": keys.number("rope.freq_base", default_theta)}
    factor = scaling.number("factor", keys.number("rope.scale_linear", 0))
    if kind in ("none", "longrope") or not factor:  # The factors of longrope are tensors.
        return parameters
    return parameters | {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": scaling.count("original_context_length", keys.count("context_length")),
        "beta_fast": scaling.number("yarn_beta_fast", 32),
        "beta_slow": scaling.number("yarn_beta_slow", 1),
    }


def llama(source: Source) -> Config:
    if not source.keys.get("expert_count"):
        return {}
    # Mixtral is Granite's mixture without the multipliers.
    return granite(source) | {"model_type": "mixtral"}


def mistral3(source: Source) -> Config:
    keys = source.keys
    yarn = {"mscale": 1.0, "mscale_all_dim": keys.number("rope.scaling.yarn_log_multiplier", 0)}
    query_scaling = {"llama_4_scaling_beta": keys.number("attention.temperature_scale", 0)}
    return {"rope_parameters": _rope(keys) | yarn | query_scaling}


def phi3(source: Source) -> Config:
    return {"sliding_window": int(source.keys.number("attention.sliding_window", 0))}


def starcoder2(source: Source) -> Config:
    return {"norm_epsilon": source.keys.number("attention.layer_norm_epsilon")}


def gpt2(source: Source) -> Config:
    keys = source.keys
    return {
        "n_embd": keys.count("embedding_length"),
        "n_inner": keys.count("feed_forward_length"),
        "n_layer": keys.count("block_count"),
        "n_head": keys.count("attention.head_count"),
        "n_positions": keys.count("context_length"),
        "layer_norm_epsilon": keys.number("attention.layer_norm_epsilon"),
    }


def granite(source: Source) -> Config:
    """Either architecture may hold any Granite without Mamba layers. A dense Granite 4 has only a shared expert."""
    keys = source.keys
    config: Config = {
        "computed_as": "granite",
        "num_local_experts": 0,
        "attention_multiplier": keys.number("attention.scale", 0) or source.head_dim**-0.5,
        "embedding_multiplier": keys.number("embedding_scale", 0) or 1,
        "residual_multiplier": keys.number("residual_scale", 0) or 1,
        "logits_scaling": keys.number("logit_scale", 0) or 1,
    }
    if keys.get("expert_count"):
        config["computed_as"] = "granitemoe"
        config["num_local_experts"] = source.experts
        config["num_experts_per_tok"] = keys.count("expert_used_count")
    has_rope = keys.flag("rope.scaling.finetuned", True)  # which means something else for other architectures
    if keys.get("expert_shared_feed_forward_length") or not has_rope:
        config["computed_as"] = "granitemoehybrid"
        config["shared_intermediate_size"] = keys.count("expert_shared_feed_forward_length")
        config["position_embedding_type"] = "rope" if has_rope else "nope"
    return config


def qwen3_moe(source: Source) -> Config:
    return _qwen_experts(source) | {"norm_topk_prob": True}


def qwen3_5(source: Source) -> Config:
    ssm = source.keys.under("ssm")
    value_heads = ssm.count("time_step_rank")
    recurrent = [source.has(index, "ssm_a") for index in source.layers]
    return {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "linear_num_key_heads": ssm.count("group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": ssm.count("state_size"),
        "linear_value_head_dim": ssm.count("inner_size") // value_heads,
        "linear_conv_kernel_dim": ssm.count("conv_kernel"),
    }


def qwen3_5_moe(source: Source) -> Config:
    shared = {"shared_expert_intermediate_size": source.keys.count("expert_shared_feed_forward_length")}
    return qwen3_5(source) | _qwen_experts(source) | shared


def _qwen_experts(source: Source) -> Config:
    return {
        "num_experts": source.experts,
        "num_experts_per_tok": source.keys.count("expert_used_count"),
        "moe_intermediate_size": source.keys.count("expert_feed_forward_length"),
    }


def gemma2(source: Source) -> Config:
    keys = source.keys
    return {
        "query_pre_attn_scalar": _gemma_scalar(source, _GEMMA2_27B_LAYERS),
        "sliding_window": keys.count("attention.sliding_window", 4096),
        "attn_logit_softcapping": keys.number("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30.0),
    }


def gemma3(source: Source) -> Config:
    keys = source.keys
    window = int(keys.number("attention.sliding_window", 0))
    return {
        "query_pre_attn_scalar": _gemma_scalar(source, _GEMMA3_27B_LAYERS),
        "sliding_window": window,
        "layer_types": _layer_types(source, default_period=6 if window else 1),
        "rope_parameters": {"full_attention": _rope(keys, default_theta=1e6)},
        "rope_local_base_freq": keys.number("rope.freq_base_swa", 1e4),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0),
    }


def _gemma_scalar(source: Source, layers_of_27b: int) -> int:
    """No key gives the scale of the scores. Only the 27B model does not take it from the size of a head."""
    per_head = source.keys.count("embedding_length") // source.keys.count("attention.head_count")
    return per_head if len(source.layers) == layers_of_27b else source.head_dim


def gemma4(source: Source) -> Config:
    keys = source.keys
    kinds = _layer_types(source, default_period=6)
    sliding_dim = keys.count("attention.key_length_swa")
    head_dims = {"sliding_attention": sliding_dim, "full_attention": source.head_dim}
    kv_heads = source.by_layer("attention.head_count_kv")
    mlp_sizes = source.by_layer("feed_forward_length")
    first_full = kinds.index("full_attention") if "full_attention" in kinds else 0
    sliding_fraction = _rotary_factor(keys.count("rope.dimension_count_swa", sliding_dim), sliding_dim)
    proportional = {"rope_type": "proportional", "partial_rotary_factor": _turning_fraction(source)}
    config: Config = {
        "layer_types": kinds,
        "per_layer_config": {
            str(index): {"head_dim": head_dims[kinds[index]], "num_key_value_heads": kv_heads[index]}
            for index in source.layers
        },
        "sliding_window": keys.count("attention.sliding_window"),
        "attention_k_eq_v": not source.has(first_full, "attn_v.weight"),
        "num_kv_shared_layers": keys.number("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": mlp_sizes[-1] != mlp_sizes[0],
        "hidden_size_per_layer_input": int(keys.number("embedding_length_per_layer_input", 0)),
        "vocab_size_per_layer_input": source.tensors[f"{MODEL_NAMES.embedding}.weight"].shape[0],
        "rope_parameters": {
            "sliding_attention": {"partial_rotary_factor": sliding_fraction},
            "full_attention": _rope(keys, default_theta=1e6) | proportional,
        },
        "rope_local_base_freq": keys.number("rope.freq_base_swa", 1e4),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0),
    }
    if keys.get("expert_count"):
        config["enable_moe_block"] = True
        config["num_experts"] = source.experts
        config["top_k_experts"] = keys.count("expert_used_count")
        config["moe_intermediate_size"] = keys.count("expert_feed_forward_length")
    return config


def _turning_fraction(source: Source) -> float:
    """Of the dimensions of Gemma 4's full layers. The converter divides the others' frequencies by a huge number."""
    divisors = source.rope_divisors.get(ROPE_DIVISORS, ())
    turning = divisors.count(1.0)
    if len(divisors) != source.head_dim // 2 or not all(divisor > _NEVER_TURNS for divisor in divisors[turning:]):
        raise source.error(f"needs {source.head_dim // 2} numbers in {ROPE_DIVISORS}: first ones, and then huge ones")
    return _rotary_factor(2 * turning, source.head_dim)


def _layer_types(source: Source, default_period: int) -> list[str]:
    """The key has a flag for each layer that slides, or the period of the layers that do not."""
    key = "attention.sliding_window_pattern"
    if type(source.keys.get(key)) is list:
        sliding = source.keys.array(key, bool)[: len(source.layers)]
    else:
        period = source.keys.count(key, default_period)
        sliding = [(index + 1) % period > 0 for index in source.layers]
    if len(sliding) < len(source.layers):
        raise source.error(f"needs a flag in {key} for each of its {len(source.layers)} layers")
    return ["sliding_attention" if slides else "full_attention" for slides in sliding]


def gpt_oss(source: Source) -> Config:
    keys = source.keys
    return {
        "num_local_experts": source.experts,
        "num_experts_per_tok": keys.count("expert_used_count"),
        "intermediate_size": keys.count("expert_feed_forward_length"),
        "sliding_window": keys.count("attention.sliding_window"),
        "layer_types": _layer_types(source, default_period=2),
        "rope_parameters": _rope(keys) | {"truncate": False},
    }


def glm4_moe(source: Source) -> Config:
    return _deepseek_experts(source) | {"use_qk_norm": source.has(0, "attn_q_norm.weight")}


def deepseek(source: Source) -> Config:
    keys = source.keys
    attention = keys.under("attention")
    if attention.number("temperature_scale", 0):
        raise source.error("scales its queries by their position, which latent attention does not do here")
    rotated_dim = keys.count("rope.dimension_count")
    # The converter writes a tenth of it, and nothing of mscale, which the published models set to the same.
    mscale = 10 * keys.number("rope.scaling.yarn_log_multiplier", 0)
    return _deepseek_experts(source) | {
        "q_lora_rank": int(attention.number("q_lora_rank", 0)),
        "kv_lora_rank": attention.count("kv_lora_rank"),
        # Newer files give the sizes of the latent under the usual keys.
        "qk_nope_head_dim": attention.count("key_length_mla", source.head_dim) - rotated_dim,
        "v_head_dim": attention.count("value_length_mla", attention.count("value_length")),
        "qk_rope_head_dim": rotated_dim,
        "partial_rotary_factor": 1,
        "rope_parameters": _rope(keys) | {"mscale": mscale, "mscale_all_dim": mscale},
    }


def _deepseek_experts(source: Source) -> Config:
    keys = source.keys
    experts = source.experts
    # Files of GLM-4.7-Flash lack the key, as those of DeepSeek V2 do. Only a sigmoid router has the bias.
    has_bias = source.has(source.layers[-1], "exp_probs_b.bias")
    if keys.get("expert_gating_func", _SIGMOID if has_bias else None) != _SIGMOID:
        raise source.error(
            "chooses its experts by a softmax, as DeepSeek V2 does, and only the sigmoid router of V3 is computed "
            "here; try the model's safetensors checkpoint, which may run through transformers"
        )
    # Files of V3 and R1 were published before there were keys for their groups.
    groups, top_groups = (8, 4) if (len(source.layers), experts) == _DEEPSEEK_V3_SIZE else (1, 1)
    return {
        "n_routed_experts": experts,
        "num_experts_per_tok": keys.count("expert_used_count"),
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
        "n_shared_experts": keys.number("expert_shared_count", 0),
        "first_k_dense_replace": keys.number("leading_dense_block_count", 0),
        "n_group": int(keys.number("expert_group_count", 0)) or groups,
        "topk_group": int(keys.number("expert_group_used_count", 0)) or top_groups,
        "norm_topk_prob": keys.flag("expert_weights_norm", False),
        "routed_scaling_factor": keys.number("expert_weights_scale", 0) or 1,
    }
