"""DeepSeek V3 and its kin: R1, Kimi K2, and GLM's mixtures, which have its router."""

from dataclasses import replace

from shard.architecture.families.common import (
    HEAD_NORMS,
    model_of,
    read_activation,
    read_attention,
    read_layer_kinds,
    read_mlp,
    with_defaults,
)
from shard.architecture.layers.base import LayerSpec, MixerSpec
from shard.architecture.layers.latent_attention import LatentAttentionSpec
from shard.architecture.layers.mixture import MixtureNames, MixtureSpec, Routing
from shard.architecture.layers.mlp import MlpNames, MlpSpec
from shard.architecture.rope import read_rope, yarn_score_factor
from shard.architecture.spec import ModelNames, ModelSpec
from shard.checkpoint.config_json import ConfigJson
from shard.checkpoint.errors import CheckpointError

_MIXTURE_NAMES = MixtureNames(choice_bias="mlp.gate.e_score_correction_bias")
_SHARED_NAMES = MlpNames("mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj", "mlp.shared_experts.down_proj")
_GLM_DEFAULTS = {"rms_norm_eps": 1e-5, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}


def deepseek_v3(config: ConfigJson) -> ModelSpec:
    config = with_defaults(
        config,
        max_position_embeddings=4096,
        q_lora_rank=1536,
        qk_nope_head_dim=128,
        v_head_dim=128,
        n_group=8,
        topk_group=4,
        num_experts_per_tok=8,
        routed_scaling_factor=2.5,
        first_k_dense_replace=3,
    )
    return _read_model(config, _read_latent_attention(config))


def glm4_moe_lite(config: ConfigJson) -> ModelSpec:
    """GLM-4.7-Flash."""
    config = with_defaults(
        config,
        **_GLM_DEFAULTS,
        max_position_embeddings=202752,
        q_lora_rank=768,
        qk_nope_head_dim=192,
        v_head_dim=256,
        num_experts_per_tok=4,
        routed_scaling_factor=1.8,
    )
    return deepseek_v3(config)


def glm4_moe(config: ConfigJson) -> ModelSpec:
    """GLM-4.5 to 4.7, whose attention is the ordinary kind."""
    config = with_defaults(
        config,
        **_GLM_DEFAULTS,
        max_position_embeddings=131072,
        num_key_value_heads=8,
        partial_rotary_factor=0.5,
        num_experts_per_tok=8,
        routed_scaling_factor=1.0,
    )
    attention = replace(read_attention(config), qkv_bias=config.flag("attention_bias", False))
    if config.flag("use_qk_norm", False):
        attention = replace(attention, names=HEAD_NORMS)
    return _read_model(config, attention)


def _read_latent_attention(config: ConfigJson) -> LatentAttentionSpec:
    plain_dim = config.count("qk_nope_head_dim")
    rotated_dim = config.count("qk_rope_head_dim", 64)
    max_positions = config.count("max_position_embeddings")
    attention = LatentAttentionSpec(
        heads=config.count("num_attention_heads"),
        query_rank=config.count("q_lora_rank") if config.get("q_lora_rank") else 0,
        latent_dim=config.count("kv_lora_rank", 512),
        plain_dim=plain_dim,
        rotated_dim=rotated_dim,
        value_dim=config.count("v_head_dim"),
        rope=read_rope(config, rotated_dim, max_positions),
        scale=(plain_dim + rotated_dim) ** -0.5 * yarn_score_factor(config, max_positions),
        pairs_neighbours=config.flag("rope_interleave", True),
        bias=config.flag("attention_bias", False),
    )
    if attention.bias and not attention.query_rank:
        raise CheckpointError("config.json sets attention_bias without a q_lora_rank, which is not supported")
    return attention


def _read_mixture(config: ConfigJson) -> MixtureSpec:
    config.require("scoring_func", "sigmoid")
    size = config.count("moe_intermediate_size")
    activation = read_activation(config)
    routing = Routing(
        top_k=config.count("num_experts_per_tok"),
        scoring="sigmoid",
        groups=config.count("n_group", 1),
        top_groups=config.count("topk_group", 1),
        renormalizes=config.flag("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor"),
    )
    shared_size = size * int(config.number("n_shared_experts", 1))
    shared = MlpSpec(shared_size, activation, names=_SHARED_NAMES) if shared_size > 0 else None
    experts = config.count("n_routed_experts")
    hidden_size = config.count("hidden_size")
    return MixtureSpec(experts, size, hidden_size, activation, routing, shared=shared, names=_MIXTURE_NAMES)


def _read_model(config: ConfigJson, mixer: MixerSpec) -> ModelSpec:
    dense_layers = config.number("first_k_dense_replace", 0)
    kinds = read_layer_kinds(config, "mlp_layer_types", ("sparse", "dense"), lambda index: index < dense_layers)
    parts = {"dense": read_mlp(config), "sparse": _read_mixture(config)}
    spec = model_of(config, [LayerSpec(mixer, parts[kind]) for kind in kinds])
    # The layers for predicting several tokens at once follow the model's own.
    drafting_layers = range(len(kinds), len(kinds) + int(config.number("num_nextn_predict_layers", 1)))
    names = ModelNames(unused=tuple(f"model.layers.{index}." for index in drafting_layers))
    return replace(spec, names=names, float16_safe=False)
