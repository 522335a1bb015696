"""Tells preflight what a whole tower needs, after a trial without weights. It runs in a process of its own.

The question on its standard input has `config` and `processor`. The answer, in JSON, is the last line of its output.
"""

import json
import sys
from collections.abc import Callable, Mapping
from math import isqrt
from typing import Any

import numpy
import torch
import transformers
from google.protobuf.json_format import MessageToDict
from PIL import Image
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.modeling_layers import GradientCheckpointingLayer

from shard.architecture.vision.sizing import target_size
from shard.vision.encoder import CHANNELS
from shard.vision.features import ImageFeatures
from shard_proto.v1.control_pb2 import WholeImages

_TRIAL_SIZES = ((97, 301), (31, 20), (1100, 427))


class _TrialError(Exception):
    """Its text says why the tower cannot be used."""


class _WithoutArithmetic(TorchFunctionMode):
    """Products and attention give zeros of the right shape."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear:
            rows, weight = args[:2]
            if rows.shape[-1] == weight.shape[1]:
                return rows.new_zeros(*rows.shape[:-1], len(weight))
        if func is functional.scaled_dot_product_attention:
            return torch.zeros_like(args[0])
        return func(*args, **(kwargs or {}))


def describe(config_json: Mapping[str, Any], processor_settings: Mapping[str, Any]) -> dict[str, Any]:
    features = ImageFeatures(config_json, processor_settings)
    shapes = features.shapes
    images = _read_sizing(features)
    resized = [_try_processor(features, images, *size) for size in _TRIAL_SIZES]
    images.additions = _try_tower(features, images, resized[0]) - 1
    config = features.config
    token_names = ["image_token_id", *(name for name in config.to_dict() if "_token_" in name)]
    return {
        "shapes": shapes,
        "images": MessageToDict(images),
        "resample": int(features.processor.resample),
        "token_ids": {name: getattr(config, name) for name in token_names},
        "widest": getattr(config.vision_config, "intermediate_size", 0) or CHANNELS * images.token_side**2,
    }


def _read_sizing(features: ImageFeatures) -> WholeImages:
    config = features.config
    processor = features.processor
    images = WholeImages(sizing=features.family.sizing)
    match features.family.sizing:
        case "area":
            patch_side = processor.patch_size
            images.token_side = patch_side * processor.merge_size
            images.min_pixels = processor.size["shortest_edge"]
            images.max_pixels = processor.size["longest_edge"]
        case "budget":
            patch_side = processor.patch_size
            images.token_side = patch_side * processor.pooling_kernel_size
            images.max_pixels = processor.max_soft_tokens * images.token_side**2
        case "edge":
            patch_side = config.vision_config.patch_size
            images.token_side = patch_side * config.spatial_merge_size
            images.longest_edge = processor.size["longest_edge"]
            processor.patch_size = images.token_side  # as the processor for text and images together tells it
        case "fixed":
            patch_side = config.vision_config.patch_size
            images.longest_edge = config.vision_config.image_size
            images.token_side = images.longest_edge // isqrt(config.mm_tokens_per_image)
    images.patches_per_token = (images.token_side // patch_side) ** 2
    return images


def _try_processor(features: ImageFeatures, images: WholeImages, width: int, height: int) -> Image.Image:
    """Resizes an image as the router would. What the shard makes of that must be what the processor alone gives."""
    image = Image.fromarray(numpy.random.default_rng(0).integers(0, 256, (height, width, CHANNELS), numpy.uint8))
    resized = image.resize(target_size(images, width, height), features.processor.resample)
    expected = features.processor(images=[image], return_tensors="pt")
    if not all(torch.equal(tensor, expected[name]) for name, tensor in features.preprocess(resized).items()):
        raise _TrialError(
            "its image processor is set to cut or resize images in a way that is not supported; "
            "use the processor's settings of the original model"
        )
    return resized


def _try_tower(features: ImageFeatures, images: WholeImages, resized: Image.Image) -> int:
    """Returns how many embeddings it gives for each token."""
    features.assign(
        {name: torch.zeros(()).expand(shape) for name, shape in features.shapes.items()}, torch.device("cpu")
    )
    layers = [module for module in features.model.modules() if isinstance(module, GradientCheckpointingLayer)]
    for layer in layers[1:]:  # they change no shape, and would take seconds even without products
        layer.forward = lambda hidden_states, *_, **__: hidden_states
    inputs = features.preprocess(resized)
    with torch.inference_mode(), _WithoutArithmetic():
        levels, tokens, width = features.compute(inputs).shape
    expected_tokens = resized.width * resized.height // images.token_side**2
    decoder_width = features.config.get_text_config().hidden_size
    if (tokens, width) != (expected_tokens, decoder_width):
        raise _TrialError(
            f"in a trial its vision tower gave {tokens} embeddings of width {width}, where the processor's settings "
            f"and config.json call for {expected_tokens} of width {decoder_width}; use the files of one model"
        )
    return levels


def answer(question: str) -> str:
    asked = json.loads(question)
    try:
        return json.dumps(describe(asked["config"], asked["processor"]))
    except _TrialError as error:
        problem = str(error)
    except Exception as error:  # any config, and any version of transformers
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        problem = (
            f"transformers {transformers.__version__} cannot run its vision tower ({cause}); "
            "upgrade transformers, or check config.json and the processor's settings"
        )
    return json.dumps({"problem": problem})


if __name__ == "__main__":
    print(f"\n{answer(sys.stdin.read())}")  # on a line of its own, whatever a library has printed
