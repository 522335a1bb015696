"""Gives each kind of part the names and the layout that GGUF has for it, which are the same in every family.

No key tells which matrices are fused or have a bias, so the names of a layer's tensors decide.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from shard.architecture.layers.attention import AttentionNames, AttentionSpec
from shard.architecture.layers.base import FeedForwardSpec, LayerNormNames, LayerSpec, MixerSpec
from shard.architecture.layers.delta_net import DeltaNetNames, DeltaNetSpec
from shard.architecture.layers.latent_attention import LatentAttentionNames, LatentAttentionSpec
from shard.architecture.layers.layer_inputs import LayerInputsNames
from shard.architecture.layers.mixture import MixtureNames, MixtureSpec, SideBySideNorms, SideBySideSpec
from shard.architecture.layers.mlp import MlpNames, MlpSpec

Has = Callable[[str], bool]
"""Whether the layer has a tensor of this name."""

EXPERTS = "ffn_exps"  # No tensor has this name: `places.py` finds each expert in the stacks.
LAYER_INPUTS_NAMES = LayerInputsNames(
    table="per_layer_token_embd",
    projection="per_layer_model_proj",
    norm="per_layer_proj_norm",
    layer_gate="inp_gate",
    layer_projection="proj",
    layer_norm="post_norm",
)


def as_stored(layer: LayerSpec, has: Has) -> LayerSpec:
    norms = layer.norms
    # Some architectures keep transformers' name for the norm before the feed-forward part.
    is_named_after_mixer = not norms.after_mixer and has("post_attention_norm.weight")
    before_feed_forward = "post_attention_norm" if is_named_after_mixer else "ffn_norm"
    return replace(
        layer,
        mixer=_MIXERS[type(layer.mixer)](layer.mixer, has),
        feed_forward=_FEED_FORWARDS[type(layer.feed_forward)](layer.feed_forward, has),
        norms=LayerNormNames(
            before_mixer="attn_norm",
            after_mixer=norms.after_mixer and "post_attention_norm",
            before_feed_forward=norms.before_feed_forward and before_feed_forward,
            after_feed_forward=norms.after_feed_forward and "post_ffw_norm",
        ),
        scalar=layer.scalar and "layer_output_scale.weight",
    )


def _attention(attention: AttentionSpec, has: Has) -> AttentionSpec:
    usual = attention.names
    names = AttentionNames(
        query="attn_q",
        key=usual.key and "attn_k",
        value=usual.value and "attn_v",
        fused_qkv="attn_qkv" if usual.fused_qkv and has("attn_qkv.weight") else "",
        output="attn_output",
        query_norm=usual.query_norm and "attn_q_norm",
        key_norm=usual.key_norm and "attn_k_norm",
        sinks=usual.sinks and "attn_sinks.weight",
    )
    qkv_bias = has(f"{names.fused_qkv or names.query}.bias")
    return replace(attention, names=names, qkv_bias=qkv_bias, output_bias=has("attn_output.bias"))


def _latent_attention(attention: LatentAttentionSpec, has: Has) -> LatentAttentionSpec:
    is_split = not has("attn_kv_b.weight")  # as in all but the older files
    names = LatentAttentionNames(
        plain_query="attn_q",
        query_latent="attn_q_a",
        query_norm="attn_q_a_norm",
        query="attn_q_b",
        latent="attn_kv_a_mqa",
        latent_norm="attn_kv_a_norm",
        expansion="attn_v_b" if is_split else "attn_kv_b",
        key_expansion="attn_k_b" if is_split else "",
        output="attn_output",
    )
    return replace(attention, names=names)


def _delta_net(delta_net: DeltaNetSpec, has: Has) -> DeltaNetSpec:
    names = DeltaNetNames(
        qkv="attn_qkv",
        output_gate="attn_gate",
        strength="ssm_beta",
        decay="ssm_alpha",
        convolution="ssm_conv1d.weight",
        decay_rates="ssm_a",
        step_biases="ssm_dt.bias",
        norm="ssm_norm.weight",
        output="ssm_out",
    )
    return replace(delta_net, names=names, negates_rates=True, in_rounds=True)


def _mlp(mlp: MlpSpec, has: Has, suffix: str = "") -> MlpSpec:
    gate, up, down = (f"ffn_{matrix}{suffix}" for matrix in ("gate", "up", "down"))
    is_fused = mlp.names.gate == mlp.names.up and not has(f"{gate}.weight")
    names = MlpNames(mlp.names.gate and (up if is_fused else gate), up, down)
    return replace(mlp, names=names, bias=has(f"{up}.bias"))


def _mixture(mixture: MixtureSpec, has: Has) -> MixtureSpec:
    usual = mixture.names
    names = MixtureNames(
        router="ffn_gate_inp",
        experts=EXPERTS,
        choice_bias=usual.choice_bias and "exp_probs_b.bias",
        expert_scales=usual.expert_scales and "ffn_down_exps.scale",
        shared_gate=usual.shared_gate and "ffn_gate_inp_shexp",
    )
    return replace(mixture, names=names, shared=mixture.shared and _mlp(mixture.shared, has, "_shexp"))


def _side_by_side(both: SideBySideSpec, has: Has) -> SideBySideSpec:
    norms = SideBySideNorms(
        before_dense="ffn_norm",
        after_dense="post_ffw_norm_1",
        before_mixture="pre_ffw_norm_2",
        after_mixture="post_ffw_norm_2",
    )
    dense = _mlp(both.dense, has)
    mixture = _mixture(both.mixture, has)
    return replace(both, dense=dense, mixture=mixture, norms=norms, router_scale="ffn_gate_inp.scale")


_MIXERS: dict[type[MixerSpec], Callable[[Any, Has], MixerSpec]] = {
    AttentionSpec: _attention,
    DeltaNetSpec: _delta_net,
    LatentAttentionSpec: _latent_attention,
}
_FEED_FORWARDS: dict[type[FeedForwardSpec], Callable[[Any, Has], FeedForwardSpec]] = {
    MixtureSpec: _mixture,
    MlpSpec: _mlp,
    SideBySideSpec: _side_by_side,
}
