"""What the router makes of an image for a whole tower, against transformers' processors."""

import json
import random

import pytest
import torch
from PIL import Image
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from launcher.config.schema import ServerConfig
from launcher.router.requests.errors import RequestError
from launcher.router.requests.request import Chat
from launcher.router.requests.served_model import ServedModel
from shard.architecture.vision.sizing import ShapeError, crop_of_size, largest_size, limit_tokens, target_size
from shard.vision.features import ImageFeatures
from shard_proto.v1.control_pb2 import WholeImages
from tests.support import checkpoints, vision
from tests.support.families.towers import encode
from tests.support.local import preflight
from tests.support.vision import file_of, picture

SIZES = [(1, 1), (3, 50), (8, 8), (12, 20), (64, 64), (65, 63), (100, 45), (300, 11), (7, 400), (641, 480)]


def pixtral_size(height, width):
    size = get_resize_output_image_size(torch.empty(3, height, width, device="meta"), 1540, 28, "channels_first")
    if not all(size):
        raise ValueError("Pillow would refuse this size")
    return size


# The settings of the published models, and the height and width that transformers gives an image with them.
PUBLISHED = {
    "qwen2_5_vl": (
        WholeImages(sizing="area", token_side=28, min_pixels=3136, max_pixels=12845056),
        lambda height, width: smart_resize(height, width, 28, 3136, 12845056),
    ),
    "qwen3_vl": (
        WholeImages(sizing="area", token_side=32, min_pixels=65536, max_pixels=4194304),
        lambda height, width: smart_resize(height, width, 32, 65536, 4194304),
    ),
    "gemma4": (
        WholeImages(sizing="budget", token_side=48, max_pixels=280 * 48**2),
        lambda height, width: get_aspect_ratio_preserving_size(height, width, 16, 280 * 9, 3),
    ),
    "mistral3": (WholeImages(sizing="edge", token_side=28, longest_edge=1540), pixtral_size),
}


def sizes_of_every_scale(count):
    rng = random.Random(0)
    return [(int(2 ** rng.uniform(0, 16)), int(2 ** rng.uniform(0, 16))) for _ in range(count)]


@pytest.mark.parametrize("name", PUBLISHED)
def test_sizes_and_refusals_are_those_of_transformers(name):
    images, judge = PUBLISHED[name]
    most = crop_of_size(images, largest_size(images)).length
    for width, height in sizes_of_every_scale(2000):
        try:
            expected = judge(height, width)
        except ValueError:
            with pytest.raises(ShapeError):
                target_size(images, width, height)
        else:
            size = target_size(images, width, height)
            assert (size.height, size.width) == expected
            assert 0 < crop_of_size(images, size).length <= most


@pytest.mark.parametrize("name", ["qwen2_5_vl", "mistral3"])
def test_a_limit_on_tokens_holds_for_every_shape(name):
    images = WholeImages()
    images.CopyFrom(PUBLISHED[name][0])
    limit_tokens(images, 1000)
    ordinary = [size for size in sizes_of_every_scale(2000) if max(size) <= 200 * min(size)]
    assert 900 < max(crop_of_size(images, target_size(images, *size)).length for size in ordinary) <= 1000


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "gemma4_26b", "mistral3"])
def test_tokens_and_pixels_are_those_of_the_whole_processor(with_whole_tower, name):
    model = with_whole_tower(name)
    plan = preflight(model.folder).plan
    features = ImageFeatures(json.loads(plan.model.config_json), json.loads(plan.model.vision.whole.processor_json))
    for size in SIZES:
        image = picture(*size)
        expected = model.inputs([image])
        tokens, (crop,) = encode(plan, image)
        assert tokens == expected["input_ids"][0].tolist()
        inputs = features.preprocess(Image.frombytes("RGB", (crop.width, crop.height), crop.pixels))
        assert "pixel_values" in inputs
        assert all(torch.equal(tensor, expected[key]) for key, tensor in inputs.items())


@pytest.mark.parametrize(
    ("name", "why"), [("qwen3_vl", "more than 200 times the other"), ("mistral3", "leaves less than a pixel")]
)
def test_a_sliver_is_refused(with_whole_tower, name, why):
    plan = preflight(with_whole_tower(name).folder).plan
    with pytest.raises(RequestError, match=f"image 2 has 900 x 2 pixels: .*{why}"):
        encode(plan, picture(9, 9), picture(900, 2))


def test_a_large_image_is_scaled_to_the_cap_and_to_half_the_context(with_whole_tower, tmp_path):
    folder = checkpoints.copy(with_whole_tower("qwen3_vl").folder, tmp_path)
    checkpoints.edit_json(folder / "preprocessor_config.json", max_pixels=16384 * 64)
    plan = preflight(folder, {"model.max_context": 800}).plan
    assert any("up to 4096 tokens" in note for note in plan.notes)
    assert encode(plan, picture(1000, 1000)).crops[0].length == 400


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "mistral3"])
def test_a_typed_placeholder_is_no_image(with_whole_tower, name):
    model = with_whole_tower(name)
    plan = preflight(model.folder).plan
    typed = f"What is {model.family.placeholder} for?"
    image = picture(30, 20)
    parts = [{"type": "text", "text": typed}, {"type": "image"}]
    chat = Chat([{"role": "user", "content": parts}], images=[file_of(image)])
    tokens, (crop,) = ServedModel(plan).encode(chat, ServerConfig())
    before = f"<|im_start|>user\n{typed}"
    assert tokens[: crop.position] == vision.encode(model.folder, before + plan.model.vision.whole.opening)
    assert encode(plan, text=typed) == (vision.encode(model.folder, before + "<|im_end|>\nassistant:"), ())
