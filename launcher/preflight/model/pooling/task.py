"""Tells from a checkpoint whether it embeds or reranks, and how."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from launcher.preflight.model.pooling.modules import read_modules, read_transformer_settings
from shard.architecture.families import is_native
from shard.architecture.families.encoders import ENCODER_FAMILIES, is_native_encoder
from shard.architecture.families.multimodal import language_config
from shard.architecture.pooling import HeadStep, Output, PoolingSpec, Route
from shard.checkpoint.config_json import ConfigJson
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.gguf.header import Metadata

_CLASSIFIER = "ForSequenceClassification"
_OTHER_HEADS = {
    "ForTokenClassification": "labels each token",
    "ForQuestionAnswering": "marks an answer in a text",
    "ForMultipleChoice": "chooses among answers",
    "HF_ColBERT": "gives a vector for each token (late interaction)",
}
_OUTPUTS: dict[str, Output] = {
    "feature-extraction": "hidden",
    "sequence-classification": "score",
    "text-generation": "logits",
}
_GGUF_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}  # by pooling_type
_HARMLESS_CHANGES = ("trust_remote_code", "use_cache")
_READ_RESULTS = {"hidden": "last_hidden_state", "score": "logits", "logits": "logits"}


class FoundPooling(NamedTuple):
    spec: PoolingSpec
    notes: tuple[str, ...] = ()


def find_pooling(folder: Path, names: Collection[str], config: Mapping[str, Any], task: str) -> FoundPooling | None:
    """`task` is `model.task`. Returns None for a model that generates, as far as its files tell."""
    if task == "generate":
        return None
    architecture = _architecture(config)
    for ending, purpose in _OTHER_HEADS.items():
        if architecture.endswith(ending):
            raise CheckpointError(f"{architecture} {purpose}; only models that generate, embed or rerank can be served")

    if "modules.json" in names:
        found = FoundPooling(_from_modules(folder, config))
    elif architecture.endswith(_CLASSIFIER) and task != "embed":
        found = FoundPooling(_classifier(config))
    elif task == "rerank":
        if _is_an_encoder(config):
            raise CheckpointError("model.task is rerank, but this encoder has no classifier that could give a score")
        found = _causal_reranker(_route(config))
    elif task == "embed" or _is_an_encoder(config):
        found = _plain_embedder(config)
    else:
        return None
    if task not in ("auto", found.spec.task):
        raise CheckpointError(
            f"model.task is {task}, but modules.json describes a model whose task is {found.spec.task}"
        )
    _refuse_own_code(config, found.spec)
    return found


def find_pooling_in_gguf(metadata: Metadata, task: str) -> FoundPooling | None:
    """A GGUF file has no modules, and says only how its tokens are pooled. Its vectors are normalised."""
    kind = metadata.get(f"{metadata.get('general.architecture')}.pooling_type")
    if task == "generate" or (task == "auto" and not kind):
        return None
    if kind and kind not in _GGUF_MODES:
        raise CheckpointError(f"the GGUF file has the pooling_type {kind}, which is not supported")
    if task == "rerank":
        return _causal_reranker("decoder")
    mode = _GGUF_MODES[kind] if kind else "lasttoken"
    spec = PoolingSpec("embed", "decoder", modes=(mode,), steps=(HeadStep("normalize"),))
    if mode == "lasttoken" and not metadata.get("tokenizer.ggml.add_eos_token"):
        note = (
            "the GGUF file adds no end token to an input (tokenizer.ggml.add_eos_token), so a vector is that of the "
            "text's own last token; if the model was trained with one, as Qwen3-Embedding was, use a newer conversion"
        )
        return FoundPooling(spec, (note,))
    return FoundPooling(spec)


def _architecture(config: Mapping[str, Any]) -> str:
    architectures = config.get("architectures")
    return str(architectures[0]) if architectures and isinstance(architectures, list) else ""


def _sees_ahead(config: Mapping[str, Any]) -> bool:
    """Whether a decoder's config has taken its causal mask away."""
    text = language_config(ConfigJson(config))
    return text.get("use_bidirectional_attention") in (True, "all") or text.get("is_causal") is False


def _is_an_encoder(config: Mapping[str, Any]) -> bool:
    """Of most other encoders, only transformers can tell."""
    architecture = _architecture(config)
    return is_native_encoder(config) or architecture.endswith(("ForMaskedLM", "EncoderModel")) or _sees_ahead(config)


def _route(config: Mapping[str, Any]) -> Route:
    if is_native_encoder(config):
        return "encoder"
    return "decoder" if is_native(config) and not _sees_ahead(config) else "transformers"


def _from_modules(folder: Path, config: Mapping[str, Any]) -> PoolingSpec:
    modules = read_modules(folder)
    settings = read_transformer_settings(folder)
    _refuse_changes_to_config(settings, config)
    is_classifier = modules.is_cross_encoder or _architecture(config).endswith(_CLASSIFIER)
    output = _read_output(settings, "score" if is_classifier and not modules.modes else "hidden")
    if output == "score" and not modules.modes and not modules.score_tokens:
        return _classifier(config)
    if modules.score_tokens:
        return PoolingSpec(
            "rerank", _route(config), "logits", steps=tuple(modules.steps), score_tokens=modules.score_tokens
        )
    if not modules.modes or output != "hidden":
        raise CheckpointError("modules.json has no Pooling of the hidden states, so the model gives no single vector")
    return PoolingSpec(
        "rerank" if modules.is_cross_encoder else "embed",
        _route(config),
        modes=modules.modes,
        steps=tuple(modules.steps),
    )


def _refuse_changes_to_config(settings: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    """sentence-transformers lays these over config.json, and one such as is_causal changes every vector."""
    changes = settings.get("config_args") or settings.get("config_kwargs")
    if not isinstance(changes, dict):
        return
    if keys := [key for key, value in changes.items() if key not in _HARMLESS_CHANGES and value != config.get(key)]:
        raise CheckpointError(
            f"sentence_bert_config.json overrides {', '.join(keys)} of config.json; write the same values there"
        )


def _read_output(settings: Mapping[str, Any], default: Output) -> Output:
    task = settings.get("transformer_task")
    if task is not None and str(task) not in _OUTPUTS:
        raise CheckpointError(f"the model's transformer_task is {task}; these work: {', '.join(_OUTPUTS)}")
    output = _OUTPUTS[task] if task else default
    modalities = settings.get("modality_config")
    if not isinstance(modalities, dict):
        return output
    for_text = modalities.get("text") or modalities.get("message")
    if isinstance(for_text, dict):
        method = for_text.get("method")
        result = for_text.get("method_output_name")
        if (method, result) != ("forward", _READ_RESULTS[output]):
            raise CheckpointError(f"the model's modality_config takes {result} from {method}, which is not supported")
    return output


def _classifier(config: Mapping[str, Any]) -> PoolingSpec:
    labels = config.get("id2label")
    count = len(labels) if isinstance(labels, dict) else config.get("num_labels", 2)
    if count != 1:
        raise CheckpointError(
            f"{_architecture(config) or 'the model'} is a classifier with {count} labels; only one with a single "
            "label can be served, as a reranker"
        )
    route = _route(config)
    if route == "transformers":
        return PoolingSpec("rerank", route, "score")
    text = language_config(ConfigJson(config))
    width_key = next((key for key in ("dim", "n_embd") if text.get(key)), "hidden_size")
    width = text.count(width_key)
    if route == "decoder":
        score = HeadStep("dense", width, 1, "score", bias=False)
        return PoolingSpec("rerank", route, steps=(score,), padding_token=text.get("pad_token_id"))
    first, activation, last = ENCODER_FAMILIES[config["model_type"]].classifier
    steps = (HeadStep("dense", width, width, first, activation=activation), HeadStep("dense", width, 1, last))
    return PoolingSpec("rerank", route, modes=("cls",), steps=steps)


def _causal_reranker(route: Route) -> FoundPooling:
    """Its two tokens are looked up once there is a tokenizer."""
    note = 'the score is the logit of "yes" less that of "no", since the checkpoint has no modules.json'
    return FoundPooling(PoolingSpec("rerank", route, "logits"), (note,))


def _plain_embedder(config: Mapping[str, Any]) -> FoundPooling:
    """As sentence-transformers does it."""
    spec = PoolingSpec("embed", _route(config))
    pooled = "the last token's hidden state"
    if not _architecture(config).endswith("ForCausalLM") or config.get("is_causal") is False:
        spec = replace(spec, modes=("mean",))
        pooled = "the mean of its tokens' hidden states"
    return FoundPooling(
        spec, (f"the checkpoint has no modules.json, so an input's vector is {pooled}, not normalised",)
    )


def _refuse_own_code(config: Mapping[str, Any], spec: PoolingSpec) -> None:
    """Such a model borrows a known model_type, and computes something else, often from tensors of the same names."""
    auto_map = config.get("auto_map")
    keys = ("AutoModel", f"AutoModel{_CLASSIFIER}")
    own = [auto_map[key] for key in keys if key in auto_map] if isinstance(auto_map, dict) else []
    if own and spec.output != "logits":
        raise CheckpointError(f"config.json has the model computed by {own[0]}, and no code from a checkpoint is run")
    if spec.route == "encoder" and (config.get("position_embedding_type") or "absolute") != "absolute":
        raise CheckpointError(f"position_embedding_type = {config['position_embedding_type']} is not supported")
    if spec.route == "encoder" and spec.output == "logits":
        raise CheckpointError("modules.json scores an encoder by its logits, which only a decoder has")
