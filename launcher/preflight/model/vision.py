"""Settles how a vision-language model's images are cut up, from the files that describe its processor."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError
from tokenizers import Tokenizer

from launcher.preflight.ask_python import ChildInterpreter
from launcher.preflight.extras import VISION_MODULES, require_extra
from launcher.preflight.model.identify import IdentifiedModel
from launcher.preflight.model.whole_tower import has_whole_tower, settle_whole_tower
from shard.architecture.vision.spec import VisionSpec
from shard.architecture.vision.whole import read_processor_settings
from shard.checkpoint.config_json import ConfigJson
from shard.checkpoint.errors import CheckpointError
from shard_proto.v1.control_pb2 import VisionPlan

# Pillow's numbers for its resampling filters.
_LANCZOS = 1
_BILINEAR = 2
_BICUBIC = 3

_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)

# The tokens with which each tiling marks an image in a prompt. The first is the placeholder for its embeddings.
_MARKERS = {
    "idefics": ("<image>", "<fake_token_around_image>"),
    "internvl": ("<IMG_CONTEXT>", "<img>", "</img>"),
}
_MAX_TILES = 256
_IDEFICS_DEFAULT_TILE = 364
_IDEFICS_DEFAULT_EDGE = 4 * _IDEFICS_DEFAULT_TILE


class _ImageSize(BaseModel):
    longest_edge: PositiveInt | None = None


class _ProcessorConfig(BaseModel):
    """The keys of preprocessor_config.json that matter here."""

    image_mean: tuple[float, float, float] | None = None
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    resample: Annotated[int, Field(ge=0, le=5)] | None = None
    size: _ImageSize = _ImageSize()
    max_image_size: _ImageSize = _ImageSize()
    do_resize: bool = True
    do_image_splitting: bool = True
    min_patches: PositiveInt = 1
    max_patches: PositiveInt = 12


def settle_vision(
    model: IdentifiedModel, tokenizer_file: str, interpreter: ChildInterpreter
) -> tuple[VisionPlan | None, list[str]]:
    """The plan for images, if the model has any use for them, and the notes for the start."""
    if model.spec.vision:
        return _tiling_plan(model.folder, model.config, model.spec.vision, tokenizer_file), []
    if has_whole_tower(model):
        return settle_whole_tower(model, tokenizer_file, interpreter)
    return None, []


def _tiling_plan(folder: Path, config: Mapping[str, Any], spec: VisionSpec, tokenizer_file: str) -> VisionPlan:
    for module in VISION_MODULES:
        require_extra("vision", module, f"a model of the family {spec.kind}")
    if spec.kind == "xcomposer":
        plan = _xcomposer_plan()
    elif spec.kind == "internvl_chat":
        plan = _internvl_chat_plan(ConfigJson(config))
    elif spec.kind == "internvl":
        plan = _internvl_plan(_read_processor_config(folder))
    else:
        plan = _idefics_plan(_read_processor_config(folder), spec)
    plan.tile = spec.tile
    plan.tokens_per_side = spec.tokens_per_side
    if not plan.min_tiles <= plan.max_tiles <= _MAX_TILES:
        raise CheckpointError(f"{folder} asks for {plan.min_tiles} to {plan.max_tiles} tiles; the most is {_MAX_TILES}")
    if markers := _MARKERS.get(plan.tiling):
        plan.placeholder = markers[0]
        plan.token = _marker_ids(markers, tokenizer_file, spec)[0]
    return plan


def _marker_ids(markers: tuple[str, ...], tokenizer_file: str, spec: VisionSpec) -> list[int]:
    tokenizer = Tokenizer.from_file(tokenizer_file)
    if absent := [marker for marker in markers if tokenizer.token_to_id(marker) is None]:
        raise CheckpointError(f"the tokenizer lacks {', '.join(absent)}, with which {spec.kind} marks an image")
    return [tokenizer.token_to_id(marker) or 0 for marker in markers]


def _read_processor_config(folder: Path) -> _ProcessorConfig:
    path, values = read_processor_settings(folder)
    try:
        return _ProcessorConfig.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(str(part) for part in first["loc"])
        raise CheckpointError(f"{path}: {key}: {first['msg']}") from None


def _xcomposer_plan() -> VisionPlan:
    return VisionPlan(
        tiling="xcomposer", placeholder="<ImageHere>", resample=_BILINEAR, max_tiles=24, mean=_CLIP_MEAN, std=_CLIP_STD
    )


def _internvl_chat_plan(config: ConfigJson) -> VisionPlan:
    """InternVL as its authors publish it, with the settings in config.json."""
    is_tiled = config.flag("dynamic_image_size", False)
    return VisionPlan(
        tiling="internvl",
        resample=_BICUBIC,
        min_tiles=config.count("min_dynamic_patch", 1) if is_tiled else 1,
        max_tiles=config.count("max_dynamic_patch", 6) if is_tiled else 1,
        thumbnail=config.flag("use_thumbnail", False),
        mean=_IMAGENET_MEAN,
        std=_IMAGENET_STD,
    )


def _internvl_plan(processor: _ProcessorConfig) -> VisionPlan:
    """InternVL as transformers saves it."""
    return VisionPlan(
        tiling="internvl",
        resample=_BICUBIC if processor.resample is None else processor.resample,
        min_tiles=processor.min_patches,
        max_tiles=processor.max_patches,
        thumbnail=True,
        mean=processor.image_mean or _CLIP_MEAN,
        std=processor.image_std or _CLIP_STD,
    )


def _idefics_plan(processor: _ProcessorConfig, spec: VisionSpec) -> VisionPlan:
    tile = processor.max_image_size.longest_edge or _IDEFICS_DEFAULT_TILE
    if tile != spec.tile:
        raise CheckpointError(
            f"the processor cuts tiles of {tile} pixels, but config.json has image_size = {spec.tile}"
        )
    longest_edge = processor.size.longest_edge or _IDEFICS_DEFAULT_EDGE
    return VisionPlan(
        tiling="idefics",
        resample=_LANCZOS if processor.resample is None else processor.resample,
        longest_edge=longest_edge if processor.do_resize else 0,
        max_tiles=_MAX_TILES if processor.do_image_splitting else 1,
        mean=processor.image_mean or (0.5, 0.5, 0.5),
        std=processor.image_std or (0.5, 0.5, 0.5),
    )
