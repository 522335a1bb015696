"""GPT-2, and the families that keep its names: GPTBigCode and CodeShell."""

from dataclasses import replace

from shard.architecture.families.common import ACTIVATIONS
from shard.architecture.layers.attention import AttentionNames, AttentionSpec
from shard.architecture.layers.base import LayerNormNames, LayerSpec
from shard.architecture.layers.mlp import MlpNames, MlpSpec
from shard.architecture.layers.norm import NormSpec
from shard.architecture.rope import read_rope
from shard.architecture.spec import ModelNames, ModelSpec
from shard.checkpoint.config_json import ConfigJson
from shard.checkpoint.errors import CheckpointError

_MODEL_NAMES = ModelNames(
    embedding="transformer.wte",
    positions="transformer.wpe",
    layer="transformer.h.{}.",
    final_norm="transformer.ln_f",
)
_ATTENTION_NAMES = AttentionNames(fused_qkv="attn.c_attn", output="attn.c_proj")
_MLP_NAMES = MlpNames(gate="", up="mlp.c_fc", down="mlp.c_proj")
_NORMS = LayerNormNames(before_mixer="ln_1", before_feed_forward="ln_2")


def gpt2(config: ConfigJson) -> ModelSpec:
    return _read_model(config, _read_attention(config), replace(_MODEL_NAMES, transposed=True))


def gpt_bigcode(config: ConfigJson) -> ModelSpec:
    attention = replace(_read_attention(config), names=replace(_ATTENTION_NAMES, fused_order="by_kv_head"))
    if config.flag("multi_query", True):
        attention = replace(attention, kv_heads=1)
    return _read_model(config, attention, _MODEL_NAMES)


def codeshell(config: ConfigJson) -> ModelSpec:
    attention = _read_attention(config)
    if config.flag("group_query_attention", True):
        attention = replace(attention, kv_heads=config.count("num_query_groups", 1))
    if config.choice("position_embedding_type", "rope", {"rope": "rope", "learned_absolute": "table"}) == "table":
        return _read_model(config, attention, _MODEL_NAMES)
    rope = read_rope(config, attention.head_dim, _read_max_positions(config))
    return _read_model(config, replace(attention, rope=rope), replace(_MODEL_NAMES, positions=""))


def _read_max_positions(config: ConfigJson) -> int:
    return config.count("n_positions", 1024)


def _read_attention(config: ConfigJson) -> AttentionSpec:
    hidden_size = config.count("n_embd")
    heads = config.count("n_head")
    if config.flag("scale_attn_by_inverse_layer_idx", False):
        raise CheckpointError("config.json sets scale_attn_by_inverse_layer_idx, which is not supported")
    return AttentionSpec(
        heads=heads,
        kv_heads=heads,
        head_dim=hidden_size // heads,
        scale=None if config.flag("scale_attn_weights", True) else 1.0,
        qkv_bias=True,
        output_bias=True,
        names=_ATTENTION_NAMES,
    )


def _read_model(config: ConfigJson, attention: AttentionSpec, names: ModelNames) -> ModelSpec:
    hidden_size = config.count("n_embd")
    mlp = MlpSpec(
        size=config.count("n_inner", 4 * hidden_size),
        activation=config.choice("activation_function", "gelu_new", ACTIVATIONS),
        bias=True,
        names=_MLP_NAMES,
    )
    return ModelSpec(
        family=config.get("model_type"),
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden_size,
        max_positions=_read_max_positions(config),
        layers=(LayerSpec(attention, mlp, _NORMS),) * config.count("n_layer"),
        norm=NormSpec(config.number("layer_norm_epsilon", 1e-5), centered=True),
        tied=config.flag("tie_word_embeddings", True),
        names=names,
    )
