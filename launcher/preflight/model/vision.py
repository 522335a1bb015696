"""Settles how a vision-language model's images are cut up, from the files that describe its processor."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError
from tokenizers import Tokenizer

from launcher.preflight.extras import require_extra
from shard.architecture.spec import VisionSpec
from shard.checkpoint.config_json import ConfigJson, read_json
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.listing import PROCESSORS
from shard_proto.v1.control_pb2 import VisionPlan

_LANCZOS, _BILINEAR, _BICUBIC = 1, 2, 3
_CLIP = {"mean": (0.48145466, 0.4578275, 0.40821073), "std": (0.26862954, 0.26130258, 0.27577711)}
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_MARKERS = {"idefics": ("<image>", "<fake_token_around_image>"), "internvl": ("<IMG_CONTEXT>", "<img>", "</img>")}
_MOST_TILES = 256


class _Edge(BaseModel):
    longest_edge: PositiveInt | None = None


class _Processor(BaseModel):
    image_mean: tuple[float, float, float] | None = None
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    resample: Annotated[int, Field(ge=0, le=5)] | None = None
    size: _Edge = _Edge()
    max_image_size: _Edge = _Edge()
    do_resize: bool = True
    do_image_splitting: bool = True
    min_patches: PositiveInt = 1
    max_patches: PositiveInt = 12


def inspect_vision(folder: Path, config: Mapping[str, Any], spec: VisionSpec, tokenizer_file: str) -> VisionPlan:
    for module in ("transformers", "PIL", "httpx"):
        require_extra("vision", module, f"a model of the family {spec.kind}")
    if spec.kind == "xcomposer":
        found = {"tiling": "xcomposer", "placeholder": "<ImageHere>", "resample": _BILINEAR, "max_tiles": 24, **_CLIP}
    elif spec.kind == "internvl_chat":
        found = _published_internvl(ConfigJson(config))
    else:
        found = _from_processor(_read_processor(folder), spec)
    plan = VisionPlan(tile=spec.tile, tokens_per_side=spec.tokens_per_side, **found)  # type: ignore[arg-type]
    if not plan.min_tiles <= plan.max_tiles <= _MOST_TILES:
        raise CheckpointError(
            f"{folder} asks for {plan.min_tiles} to {plan.max_tiles} tiles; the most is {_MOST_TILES}"
        )
    if markers := _MARKERS.get(plan.tiling):
        tokenizer = Tokenizer.from_file(tokenizer_file)
        if absent := [marker for marker in markers if tokenizer.token_to_id(marker) is None]:
            raise CheckpointError(f"the tokenizer lacks {', '.join(absent)}, with which {spec.kind} marks an image")
        plan.placeholder, plan.token = markers[0], tokenizer.token_to_id(markers[0]) or 0
    return plan


def _published_internvl(config: ConfigJson) -> dict[str, Any]:
    dynamic = config.flag("dynamic_image_size", False)
    return {
        "tiling": "internvl",
        "resample": _BICUBIC,
        "min_tiles": config.count("min_dynamic_patch", 1) if dynamic else 1,
        "max_tiles": config.count("max_dynamic_patch", 6) if dynamic else 1,
        "thumbnail": config.flag("use_thumbnail", False),
        **_IMAGENET,
    }


def _read_processor(folder: Path) -> _Processor:
    alone, combined = (folder / name for name in PROCESSORS)
    nested = read_json(combined, required=False).get("image_processor")
    try:
        return _Processor.model_validate(nested or read_json(alone))
    except ValidationError as errors:
        error = errors.errors()[0]
        raise CheckpointError(
            f"{combined if nested else alone}: {'.'.join(map(str, error['loc']))}: {error['msg']}"
        ) from None


def _from_processor(given: _Processor, spec: VisionSpec) -> dict[str, Any]:
    if spec.kind == "internvl":
        tiles = {"min_tiles": given.min_patches, "max_tiles": given.max_patches}
        found = {"tiling": "internvl", "resample": _BICUBIC, "thumbnail": True, **tiles, **_CLIP}
    elif (tile := given.max_image_size.longest_edge or 364) != spec.tile:
        raise CheckpointError(
            f"the processor cuts tiles of {tile} pixels, but config.json has image_size = {spec.tile}"
        )
    else:
        found = {"tiling": "idefics", "resample": _LANCZOS, "mean": (0.5,) * 3, "std": (0.5,) * 3}
        found["longest_edge"] = (given.size.longest_edge or 4 * 364) * given.do_resize
        found["max_tiles"] = _MOST_TILES if given.do_image_splitting else 1
    chosen = {"mean": given.image_mean, "std": given.image_std, "resample": given.resample}
    return found | {name: value for name, value in chosen.items() if value is not None}
