"""Preflight for a model that has no native family, and runs through transformers."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from launcher.preflight.ask_python import ChildInterpreter
from launcher.preflight.extras import is_installed
from launcher.preflight.model.imagined_catalog import USUAL_DTYPE, declared_dtype, imagined_tensor
from shard.architecture.cache import CacheSpec, KvCacheSpec, StateSpec
from shard.architecture.catalog import Catalog, read_all
from shard.architecture.layers.attention import AttentionSpec
from shard.architecture.layers.base import LayerContext, LayerSpec, MixerSpec
from shard.architecture.layers.mlp import MlpSpec
from shard.architecture.layers.norm import NormSpec
from shard.architecture.sharding import RankShare
from shard.architecture.spec import ModelSpec
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.mismatch import list_ignored
from shard.checkpoint.stored import StoredTensor
from shard.formats.slices import ParameterTable
from shard.via_transformers.layouts import Layouts, Source, read_formats

_DECODED_TYPE = "float32"  # no narrower type holds every product of a code and its scale
_CAUSAL_MASK = "attention.bias"  # GPT-NeoX saves it, although it is no weight


class IsAnEncoderError(CheckpointError):
    """The model cannot generate, but it may embed."""


@dataclass(frozen=True)
class _OwnCacheMixer(MixerSpec):
    """Stands for all that transformers keeps of one kind, in every layer together."""

    kept: CacheSpec | None
    scores_per_token: int

    @property
    def max_ranks(self) -> int:
        return 1

    def cache(self, share: RankShare) -> CacheSpec | None:
        return self.kept

    def parameters(self, context: LayerContext) -> ParameterTable:
        return {}

    def activations_per_token(self, share: RankShare) -> int:
        return self.scores_per_token


@dataclass(frozen=True)
class TransformersDescription:
    """What transformers has said about a model.

    Its catalogs list the tensors as a shard holds them, so a quantised matrix is there as the floats that it becomes.
    """

    spec: ModelSpec
    config_json: Mapping[str, Any]
    layouts: Layouts
    tied: frozenset[str]  # the tensors that share another's memory
    notes: tuple[str, ...]

    def read_catalog(self, files: Sequence[Path]) -> Catalog:
        sources, unused, _ = self.layouts.match(read_all(files), self.config_json)
        formats = Counter(str(source.weight_format) for source in sources.values() if source.weight_format)
        notes = [*self.notes, *self._notes_on_ignored(unused)]
        if formats:
            notes.append(_note_on_decoding(", ".join(f"{name} ({count})" for name, count in formats.most_common())))
        tensors = {name: _as_held(source, is_decoded=bool(formats)) for name, source in sources.items()}
        return Catalog(self.spec, tensors, tuple(files), tuple(notes))

    def imagined_catalog(self) -> Catalog:
        """For a plan from config.json alone."""
        notes = self.notes
        dtype = declared_dtype(self.config_json) or USUAL_DTYPE
        if quantization := read_formats(self.config_json):
            notes = (*notes, _note_on_decoding(quantization.method))
            dtype = _DECODED_TYPE
        shapes = self.layouts.shapes[-1]
        tensors = {name: imagined_tensor(dtype, shape) for name, shape in shapes.items() if name not in self.tied}
        return Catalog(self.spec, tensors, notes=notes)

    def _notes_on_ignored(self, unused: Iterable[str]) -> list[str]:
        ignored = list_ignored(name for name in unused if not name.endswith(_CAUSAL_MASK))
        if not ignored or self.spec.has_other_parts:
            return []
        return [f"transformers has no use for these tensors, so they are ignored: {ignored}"]


def describe(config_json: Mapping[str, Any], interpreter: ChildInterpreter) -> TransformersDescription:
    model_type = config_json["model_type"]
    answer = _ask_transformers("describe", model_type, config_json, interpreter)
    # An unknown method is refused here, before any weight is downloaded.
    spec = replace(_spec_for_planning(model_type, answer), quantization=read_formats(config_json))
    notes = [_note_on_route(model_type, answer)]
    if spec.has_other_parts:
        notes.append(f"{model_type} serves only text: images need a native family, and requests with one are refused")
    layouts = Layouts(**answer["layouts"])
    return TransformersDescription(spec, config_json, layouts, frozenset(answer["tied"]), tuple(notes))


def describe_encoder(
    config_json: Mapping[str, Any], output: str, interpreter: ChildInterpreter
) -> TransformersDescription:
    """For a model that embeds or reranks. `output` is as in `PoolingSpec`."""
    model_type = config_json["model_type"]
    answer = _ask_transformers("describe_encoder", model_type, {"config": config_json, "output": output}, interpreter)
    mixer = _OwnCacheMixer(None, answer["scores_per_token"])
    spec = ModelSpec(
        family=model_type,
        vocab_size=answer["vocab_size"],
        hidden_size=answer["hidden_size"],
        max_positions=answer["max_positions"],
        layers=(LayerSpec(mixer, MlpSpec(answer["mlp_size"], activation="")),),
        norm=NormSpec(eps=0.0),
        tied=False,
        quantization=read_formats(config_json),
        float16_safe=answer["float16_safe"],
        via_transformers=True,
        generates=False,
        is_encoder=True,
    )
    note = (
        f"{model_type} runs through transformers, which is slower: only inputs of equal length share a product, and "
        "there is no tensor parallelism"
    )
    return TransformersDescription(spec, config_json, Layouts(**answer["layouts"]), frozenset(answer["tied"]), (note,))


def _ask_transformers(
    script: str, model_type: str, question: Mapping[str, Any], interpreter: ChildInterpreter
) -> dict[str, Any]:
    answer: dict[str, Any] = {"problem": "the extra `transformers`, through which other models run, is not installed"}
    if is_installed("transformers") and is_installed("accelerate"):
        module = f"shard.via_transformers.scripts.{script}"
        answer = json.loads(interpreter.ask_module("asking transformers", module, json.dumps(question)))
    if "problem" in answer:
        error = IsAnEncoderError if answer.get("is_encoder") else CheckpointError
        raise error(
            f"model_type {model_type} cannot be served: {answer['problem']}. docs/models.md lists the models that can"
        )
    return answer


def _spec_for_planning(family: str, answer: Mapping[str, Any]) -> ModelSpec:
    """A dense model that needs the same cache, and about the same workspace."""
    mixers: list[MixerSpec] = [AttentionSpec(**each) for each in answer["attentions"]]
    keeps_own_cache = not mixers
    if keeps_own_cache:
        caches: list[CacheSpec | None] = [KvCacheSpec(**each) for each in answer["own_keys"]]
        caches += [StateSpec(**each) for each in answer["own_states"]]
        mixers = [_OwnCacheMixer(cache, answer["scores_per_token"]) for cache in caches or [None]]
    feed_forward = MlpSpec(answer["mlp_size"], activation="")
    return ModelSpec(
        family=family,
        vocab_size=answer["vocab_size"],
        hidden_size=answer["hidden_size"],
        max_positions=answer["max_positions"],
        layers=tuple(LayerSpec(mixer, feed_forward) for mixer in mixers),
        norm=NormSpec(eps=0.0),
        tied=False,
        float16_safe=answer["float16_safe"],
        has_other_parts=answer["has_other_inputs"],
        via_transformers=True,
        keeps_own_cache=keeps_own_cache,
    )


def _note_on_route(family: str, answer: Mapping[str, Any]) -> str:
    start = f"{family} has no native family, so it runs through transformers, which is slower"
    lacks = "tensor parallelism, CUDA graphs or packed weights"
    if answer["attentions"]:
        return f"{start}: with a paged cache and batching, but without {lacks}"
    if answer["own_keys"] or answer["own_states"]:
        way = f"It keeps transformers' own cache, because {answer['obstacle']}"
    else:
        way = "It computes the whole sequence for every token, because transformers has no working cache for it"
    return f"{start}. {way}. So sequences take turns, without a prefix cache, drafts, {lacks}"


def _note_on_decoding(formats: str) -> str:
    return (
        f"the quantised matrices, {formats}, are decoded while they load, and save no memory: by default every "
        "weight takes 4 bytes on a CPU, and 2 on a GPU"
    )


def _as_held(source: Source, *, is_decoded: bool) -> StoredTensor:
    return imagined_tensor(_DECODED_TYPE, source.shape) if is_decoded else source.plain
