"""Whatever is wrong with a whole tower, the checkpoint serves text, and says why it takes no image."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from launcher.preflight.ask_python import ChildInterpreter
from launcher.preflight.model import whole_tower
from launcher.preflight.model.identify import identify_model
from launcher.preflight.model.vision import settle_vision
from launcher.router.requests.errors import RequestError
from launcher.router.requests.request import Encoded
from launcher.router.requests.served_model import ServedModel
from shard_proto.progress import Progress
from shard_proto.v1.engine_pb2 import Crop
from tests.support import checkpoints
from tests.support.families.towers import encode
from tests.support.local import Local, preflight
from tests.support.vision import assert_greedy, picture

MATRIX = "model.visual.blocks.1.mlp.linear_fc1.weight"


def edit_weights(edit):
    def spoil(folder):
        tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
        save_file(edit(tensors), folder / "model.safetensors")

    return spoil


def edit_processor(**changes):
    return lambda folder: checkpoints.edit_json(folder / "preprocessor_config.json", **changes)


def edit_tower(**changes):
    def spoil(folder):
        tower = json.loads((folder / "config.json").read_text())["vision_config"]
        checkpoints.edit_json(folder / "config.json", vision_config=tower | changes)

    return spoil


FLAWS = {
    "no image processor's settings": lambda folder: (folder / "preprocessor_config.json").unlink(),
    "hold no vision tower": edit_weights(lambda old: {key: old[key] for key in old if "visual" not in key}),
    "vision tower is quantised": edit_weights(lambda old: old | {f"{MATRIX}_scale": torch.ones(1)}),
    "has type float8_e4m3fn": edit_weights(lambda old: old | {MATRIX: old[MATRIX].to(torch.float8_e4m3fn)}),
    "linear_fc1.weight is missing": edit_weights(lambda old: {key: old[key] for key in old if key != MATRIX}),
    "but config.json calls for": edit_tower(intermediate_size=60),
    "cannot run its vision tower": edit_tower(hidden_act="none such"),
    "embeddings of width 64": edit_tower(out_hidden_size=64),
    "in a trial its vision tower gave": edit_processor(merge_size=4),
    "cut or resize images in a way that is not supported": edit_processor(do_resize=False, patch_size=1, merge_size=1),
    "its tokenizer lacks token": checkpoints.write_tokenizer,
}


def assert_refuses_images(plan, why):
    assert plan.replicas
    assert not plan.preload
    assert not ServedModel(plan).takes_images
    assert any("serves only text" in note and why in note for note in plan.notes)
    with pytest.raises(RequestError, match="reads only text, because") as refusal:
        encode(plan, picture(9, 9))
    assert why in str(refusal.value)
    assert plan.model.folder not in plan.model.vision.refusal


def assert_serves_text(model, local):
    assert local.runner.tower is None
    prompt = encode(local.plan, text="Hello")
    (output,) = local.generate([prompt], max_tokens=3)
    with torch.inference_mode():
        logits = model.model(torch.tensor([prompt.tokens + output.tokens[:-1]])).logits[0]
    assert_greedy(logits, output.tokens, output.logprobs)


@pytest.mark.parametrize("why", FLAWS)
def test_a_flawed_checkpoint(with_whole_tower, tmp_path, why):
    model = with_whole_tower("qwen3_vl")
    FLAWS[why](checkpoints.copy(model.folder, tmp_path))
    assert_refuses_images(preflight(tmp_path).plan, why)


def test_without_the_towers_weights(with_whole_tower, tmp_path):
    model = with_whole_tower("qwen3_vl")
    FLAWS["hold no vision tower"](checkpoints.copy(model.folder, tmp_path))
    assert_serves_text(model, Local(tmp_path))


@pytest.mark.parametrize("absent", ["transformers", "PIL"])
def test_without_the_extra(with_whole_tower, monkeypatch, absent):
    monkeypatch.setattr(whole_tower, "is_installed", lambda module: module != absent)
    model = with_whole_tower("gemma3")
    local = Local(model.folder)
    assert_refuses_images(local.plan, "pip install '.[vision]'")
    assert_serves_text(model, local)


@pytest.mark.parametrize("has_tower", [True, False])
def test_a_clusters_head_goes_by_the_index(with_whole_tower, tmp_path, has_tower):
    weights = checkpoints.copy(with_whole_tower("qwen3_vl").folder, tmp_path) / "model.safetensors"
    index = {name: weights.name for name in load_file(weights) if has_tower or "visual" not in name}
    weights.unlink()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    interpreter = ChildInterpreter(Progress(), timeout=60)
    model = identify_model(tmp_path, [path.name for path in tmp_path.iterdir()], interpreter, weights=False)
    plan, _ = settle_vision(model, str(tmp_path / "tokenizer.json"), interpreter)
    assert plan.HasField("whole") == has_tower
    assert ("hold no vision tower" in plan.refusal) != has_tower


def test_the_settings_may_be_a_section_of_the_combined_file(with_whole_tower, tmp_path):
    model = with_whole_tower("mistral3")
    (checkpoints.copy(model.folder, tmp_path) / "preprocessor_config.json").unlink()
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": model.family.image_processor}))
    assert preflight(tmp_path).plan.model.vision == preflight(model.folder).plan.model.vision


def test_a_replica_without_the_tower_refuses_an_image_that_its_router_took(with_whole_tower, tmp_path):
    """As on a cluster's node whose files or extras differ from the head's."""
    prompt = Encoded([5] * 8, [Crop(position=2, length=4, tiles=1, key=b"a")])
    (checkpoints.copy(with_whole_tower("qwen3_vl").folder, tmp_path) / "preprocessor_config.json").unlink()
    refused, text = Local(tmp_path).generate([prompt, [5, 6]])
    assert refused.error.startswith("this replica serves only text, because ")
    assert "no image processor's settings" in refused.error
    assert text.finish_reason
