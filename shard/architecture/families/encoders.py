"""The encoders that are built like BERT. They embed or rerank, so they are not among `FAMILIES`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from shard.architecture.families.common import ACTIVATIONS
from shard.architecture.layers.attention import AttentionNames, AttentionSpec
from shard.architecture.layers.base import LayerNormNames, LayerSpec
from shard.architecture.layers.mlp import MlpNames, MlpSpec
from shard.architecture.layers.norm import NormSpec
from shard.architecture.sharding import RankShare
from shard.architecture.spec import NO_HEAD, ModelNames, ModelSpec
from shard.checkpoint.config_json import ConfigJson
from shard.checkpoint.errors import CheckpointError

_BERT_DEFAULTS = {"max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12, "hidden_act": "gelu"}
_DISTILBERT_KEYS = {
    "hidden_size": "dim",
    "intermediate_size": "hidden_dim",
    "num_attention_heads": "n_heads",
    "num_hidden_layers": "n_layers",
    "hidden_act": "activation",
}
# The heads that such checkpoints come with. A base model's checkpoint has them without a prefix, too.
_HEADS = ("pooler.", "cls.", "lm_head.", "classifier.", "pre_classifier.", "vocab_")


@dataclass(frozen=True)
class EncoderAttentionSpec(AttentionSpec):
    """It keeps nothing from one step to the next."""

    @property
    def max_ranks(self) -> int:
        return 1

    def cache(self, share: RankShare) -> None:
        return None

    def activations_per_token(self, share: RankShare) -> int:
        return 6 * self.heads * self.head_dim  # with the pages in which a back end wants the keys and the values


@dataclass(frozen=True)
class _EncoderMlpSpec(MlpSpec):
    def activations_per_token(self, share: RankShare) -> int:
        return self.size  # the activation works in place


class _LayerNames(NamedTuple):
    prefix: str
    attention: AttentionNames
    mlp: MlpNames
    norms: LayerNormNames


_BERT_LAYER = _LayerNames(
    "encoder.layer.{}.",
    AttentionNames(
        "attention.self.query", "attention.self.key", "attention.self.value", output="attention.output.dense"
    ),
    MlpNames("", "intermediate.dense", "output.dense"),
    LayerNormNames("", "attention.output.LayerNorm", "", "output.LayerNorm"),
)
_DISTILBERT_LAYER = _LayerNames(
    "transformer.layer.{}.",
    AttentionNames("attention.q_lin", "attention.k_lin", "attention.v_lin", output="attention.out_lin"),
    MlpNames("", "ffn.lin1", "ffn.lin2"),
    LayerNormNames("", "sa_layer_norm", "", "output_layer_norm"),
)


def _encoder(config: ConfigJson, base: str, names: _LayerNames) -> ModelSpec:
    config = config.with_defaults(_BERT_DEFAULTS)
    width = config.count("hidden_size")
    heads = config.count("num_attention_heads")
    if width % heads:
        raise CheckpointError(f"config.json has a hidden size of {width}, which {heads} heads do not divide")
    attention = EncoderAttentionSpec(
        heads, heads, width // heads, qkv_bias=True, output_bias=True, names=names.attention, sees_ahead=True
    )
    activation = config.choice("hidden_act", "gelu", ACTIVATIONS)
    mlp = _EncoderMlpSpec(config.count("intermediate_size"), activation, bias=True, names=names.mlp)
    return ModelSpec(
        family=config.get("model_type"),
        vocab_size=config.count("vocab_size"),
        hidden_size=width,
        max_positions=config.count("max_position_embeddings"),
        layers=(LayerSpec(attention, mlp, names.norms),) * config.count("num_hidden_layers"),
        norm=NormSpec(config.number("layer_norm_eps"), centered=True),
        tied=True,  # which is to say that it has no head
        names=ModelNames(
            embedding=f"{base}.embeddings.word_embeddings",
            positions=f"{base}.embeddings.position_embeddings",
            token_types=f"{base}.embeddings.token_type_embeddings",
            layer=f"{base}.{names.prefix}",
            final_norm=f"{base}.embeddings.LayerNorm",
            head=NO_HEAD,
            unused=(*_HEADS, *(f"{base}.{head}" for head in _HEADS)),
        ),
        generates=False,
        is_encoder=True,
        token_types=config.count("type_vocab_size"),
    )


def _bert(config: ConfigJson) -> ModelSpec:
    return _encoder(config, "bert", _BERT_LAYER)


def _roberta(config: ConfigJson) -> ModelSpec:
    """Its positions start after the id of its padding."""
    spec = _encoder(config, "roberta", _BERT_LAYER)
    first = int(config.number("pad_token_id", 1)) + 1
    return replace(spec, first_position=first, max_positions=spec.max_positions - first)


def _distilbert(config: ConfigJson) -> ModelSpec:
    renamed = {usual: config.get(own) for usual, own in _DISTILBERT_KEYS.items() if config.get(own)}
    spec = _encoder(ConfigJson({**config.values, **renamed, "layer_norm_eps": 1e-12}), "distilbert", _DISTILBERT_LAYER)
    return replace(spec, token_types=0, names=replace(spec.names, token_types=""))


class EncoderFamily(NamedTuple):
    read: Callable[[ConfigJson], ModelSpec]
    # Its classifier, which reads the first token: a module, an activation, and the module that gives the score.
    classifier: tuple[str, str, str]


_ROBERTA = EncoderFamily(_roberta, ("classifier.dense", "Tanh", "classifier.out_proj"))
ENCODER_FAMILIES = {
    "bert": EncoderFamily(_bert, ("bert.pooler.dense", "Tanh", "classifier")),
    "camembert": _ROBERTA,
    "distilbert": EncoderFamily(_distilbert, ("pre_classifier", "ReLU", "classifier")),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
}


def is_native_encoder(values: Mapping[str, Any]) -> bool:
    """The rare variants are left to transformers."""
    return (
        values.get("model_type") in ENCODER_FAMILIES
        and str(values.get("hidden_act") or values.get("activation") or "gelu") in ACTIVATIONS
        and not values.get("is_decoder")
        and not values.get("quantization_config")
    )
