"""Preflight for a vision tower that is taken whole from transformers. Whatever is wrong with it, text is served."""

import json
from collections.abc import Collection, Mapping
from math import prod
from string import Formatter
from typing import Any

from google.protobuf.json_format import ParseDict
from tokenizers import Tokenizer

from launcher.errors import StartError
from launcher.preflight.ask_python import ChildInterpreter
from launcher.preflight.extras import VISION_MODULES, is_installed
from launcher.preflight.model.identify import IdentifiedModel
from shard.architecture.catalog import read_all
from shard.architecture.vision.sizing import crop_of_size, largest_size, limit_tokens
from shard.architecture.vision.whole import WHOLE_TOWERS, WholeTower, read_processor_settings
from shard.checkpoint.config_json import read_json
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.listing import PROCESSORS
from shard.checkpoint.mismatch import mismatches
from shard.checkpoint.stored import StoredTensor
from shard_proto.child import EXIT_TEMPORARY
from shard_proto.v1.control_pb2 import VisionPlan

# Qwen's processors allow four times as many, and the work of the tower's attention grows with the square.
_MOST_IMAGE_TOKENS = 4096
_INDEX = "model.safetensors.index.json"
_SIGNS_OF_QUANTISATION = (".qweight", ".scales", ".weight_packed", ".weight_scale", ".weight_scale_inv")
_COPIES_OF_ACTIVATIONS = 6  # of the widest, which is that inside a layer's MLP
_COPIES_OF_RESULTS = 3


class _TextOnly(Exception):
    """Its text says why, and what to do about it."""


def has_whole_tower(model: IdentifiedModel) -> bool:
    is_native = not (model.gguf or model.spec.via_transformers)
    return is_native and model.spec.family in WHOLE_TOWERS and bool(model.config.get("vision_config"))


def settle_whole_tower(
    model: IdentifiedModel, tokenizer_file: str, interpreter: ChildInterpreter
) -> tuple[VisionPlan, list[str]]:
    try:
        plan = _make_plan(model, tokenizer_file, interpreter)
    except _TextOnly as refusal:
        return VisionPlan(refusal=str(refusal)), [f"this model serves only text, because {refusal}"]
    tokens = crop_of_size(plan.whole, largest_size(plan.whole)).length
    return plan, [f"images run through transformers' vision tower, and each takes up to {tokens} tokens"]


def _make_plan(model: IdentifiedModel, tokenizer_file: str, interpreter: ChildInterpreter) -> VisionPlan:
    family = WHOLE_TOWERS[model.spec.family]
    if not all(map(is_installed, VISION_MODULES)):
        raise _TextOnly("images need the extra `vision`; in a checkout: pip install '.[vision]'")
    settings = _read_settings(model)
    stored = _find_weights(model, family)

    answer = _ask_transformers(model, settings, interpreter)
    shapes = answer["shapes"]
    if stored is not None:
        _check_weights(family, shapes, stored)

    plan = VisionPlan(resample=answer["resample"], weight_elements=sum(map(prod, shapes.values())))
    ParseDict(answer["images"], plan.whole)
    limit_tokens(plan.whole, _MOST_IMAGE_TOKENS)
    plan.whole.is_grid = family.is_grid
    plan.whole.is_bidirectional = model.spec.sees_ahead
    plan.whole.processor_json = json.dumps(settings)
    _settle_markers(plan, family, answer["token_ids"], Tokenizer.from_file(tokenizer_file))
    if plan.token >= model.spec.vocab_size:  # its embedding is replaced, so any other does as well
        plan.token = 0
    plan.workspace_elements = _workspace(plan, family, shapes, answer["widest"], model.spec.hidden_size)
    return plan


def _read_settings(model: IdentifiedModel) -> dict[str, Any]:
    try:
        return read_processor_settings(model.folder)[1]
    except CheckpointError:  # its text has a path, which clients should not see
        files = " or ".join(PROCESSORS)
        raise _TextOnly(f"it has no image processor's settings in {files}; copy the original model's") from None


def _find_weights(model: IdentifiedModel, family: WholeTower) -> dict[str, StoredTensor] | None:
    """None on a cluster's head, which has at most their index. Anywhere else, absent weights end the start."""
    try:
        found = read_all(model.find_catalog().files)
    except CheckpointError:
        if index := read_json(model.folder / _INDEX, required=False).get("weight_map"):
            _check_names(family.stored_names(index))
        return None
    names = family.stored_names(found)
    _check_names(names)
    return {name: found[name] for name in names.values()}


def _check_names(names: Collection[str]) -> None:
    if not names:
        raise _TextOnly("its weight files hold no vision tower; serve a checkpoint that has one")
    if any(name.endswith(_SIGNS_OF_QUANTISATION) for name in names):
        raise _TextOnly("its vision tower is quantised; serve a checkpoint in which only the language model is")


def _ask_transformers(
    model: IdentifiedModel, settings: Mapping[str, Any], interpreter: ChildInterpreter
) -> dict[str, Any]:
    question = json.dumps({"config": model.config, "processor": settings})
    try:
        line = interpreter.ask_module("trying the vision tower", "shard.vision.describe", question)
    except StartError as error:
        if error.exit_code == EXIT_TEMPORARY:  # the next start may well succeed
            raise
        raise _TextOnly(f"{error.problems[0]}; install the extra `vision` again") from None
    answer: dict[str, Any] = json.loads(line)
    if "problem" in answer:
        raise _TextOnly(answer["problem"])
    return answer


def _check_weights(family: WholeTower, shapes: Mapping[str, list[int]], stored: Mapping[str, StoredTensor]) -> None:
    if problems := mismatches(shapes, family.stored_names(stored), stored):
        raise _TextOnly(
            f"its vision tower does not fit config.json ({problems[0]}); download all files of one revision again"
        )


def _settle_markers(plan: VisionPlan, family: WholeTower, token_ids: Mapping[str, int], tokenizer: Tokenizer) -> None:
    def lacking(what: str) -> _TextOnly:
        return _TextOnly(f"its tokenizer lacks {what}, which marks an image; use the original model's tokenizer")

    def spell(text: str) -> str:
        tokens = {}
        for _, name, _, _ in Formatter().parse(text):
            if name:
                tokens[name] = tokenizer.id_to_token(token_ids[name])
                if tokens[name] is None:
                    raise lacking(f"token {token_ids[name]} ({name})")
        return text.format_map(tokens)

    plan.token = token_ids["image_token_id"]
    plan.placeholder = spell(family.placeholder)
    plan.whole.opening = spell(family.opening)
    plan.whole.closing = spell(family.closing)
    if family.row_end:
        row_end = tokenizer.token_to_id(family.row_end)
        if row_end is None:
            raise lacking(family.row_end)
        plan.whole.row_end = row_end


def _workspace(
    plan: VisionPlan, family: WholeTower, shapes: Mapping[str, list[int]], widest: int, decoder_width: int
) -> int:
    """An estimate for the largest image, with attention that keeps no scores. On a GPU, the shard then measures it."""
    images = plan.whole
    size = largest_size(images)
    tokens = size.width * size.height // images.token_side**2
    patches = tokens * images.patches_per_token
    activations = _COPIES_OF_ACTIVATIONS * patches * widest
    if family.kept_by_layer:
        activations += patches * sum(shape[0] for name, shape in shapes.items() if name.endswith(family.kept_by_layer))
    mask = patches**2 if family.builds_mask else 0
    results = _COPIES_OF_RESULTS * (1 + images.additions) * tokens * decoder_width
    return activations + mask + results
