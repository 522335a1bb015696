"""The families whose towers come whole from transformers, from an image file to its tokens."""

import pytest
import torch

from shard.vision import blocks
from tests.support import checkpoints
from tests.support.families.towers import FAMILIES, encode, on_two_ranks
from tests.support.local import Local
from tests.support.vision import picture

ALBUMS = [[picture(100, 45)], [picture(33, 90, seed=1), picture(20, 27, seed=2)]]
ONE_OF_EACH_TOWER = ["qwen2_5_vl", "qwen3_vl", "gemma3", "gemma4_e4b", "gemma4_12b", "mistral3"]
SHORT_STEPS = {"shards.max_step_tokens": 13}


def each_family(*ordinary, among=FAMILIES):
    params = [pytest.param(name, marks=() if name in ordinary else pytest.mark.long) for name in among]
    return pytest.mark.parametrize("name", params)


def assert_matches(model, local):
    prompts = [encode(local.plan, *images) for images in ALBUMS]
    for images, prompt, output in zip(ALBUMS, prompts, local.generate(prompts, max_tokens=6), strict=True):
        assert model.check(images, output.tokens, output.logprobs) == prompt.tokens


@each_family("qwen3_vl", "gemma3", "gemma4_26b", "mistral3")
def test_one_rank_matches_transformers_in_chunks_and_after_a_prefix_hit(with_whole_tower, name):
    model = with_whole_tower(name)
    local = Local(model.folder, SHORT_STEPS)
    assert_matches(model, local)
    assert not local.totals["reused"]
    assert_matches(model, local)
    assert local.totals["reused"]


@each_family("qwen3_vl")
def test_two_ranks_match_transformers(with_whole_tower, name, monkeypatch):
    model = with_whole_tower(name)
    assert_matches(model, on_two_ranks(model.folder, monkeypatch, SHORT_STEPS))


@each_family("mistral3", among=ONE_OF_EACH_TOWER)
def test_sdpa_matches_transformers_with_the_tower_in_small_blocks(with_whole_tower, name, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 50)
    model = with_whole_tower(name)
    assert_matches(model, Local(model.folder, {"shards.backend": "sdpa"}))


@each_family(among=["qwen3_vl", "qwen3_5", "gemma3", "mistral3"])
def test_images_survive_preemption_and_the_cache_tells_them_apart(with_whole_tower, name):
    folder = with_whole_tower(name).folder
    plain = Local(folder, {"shards.prefix_cache_tokens": 0})
    tight = Local(folder, {"shards.cache_tokens": 256, "shards.max_step_tokens": 21})
    spotted = picture(64, 32)
    spotted.putpixel((63, 31), (0, 0, 0))
    prompts = [encode(plain.plan, image) for image in (picture(64, 32), picture(64, 32, seed=1), spotted)]
    assert prompts[0].tokens == prompts[1].tokens == prompts[2].tokens
    sampled = {"max_tokens": 70, "temperature": 1, "seed": 5}
    expected = [plain.generate([prompt], **sampled)[0] for prompt in prompts]
    assert len({tuple(output.logprobs) for output in expected}) == 3
    assert [tight.generate([prompt], **sampled)[0] for prompt in prompts] == expected
    assert tight.generate(prompts[::-1], **sampled) == expected[::-1]
    assert tight.totals["preemptions"]
    assert tight.totals["reused"]


def test_a_step_may_hold_only_the_end_of_a_row(with_whole_tower):
    model = with_whole_tower("mistral3")
    local = Local(model.folder, {"shards.max_step_tokens": 1, "shards.max_batch_size": 1})
    images = [picture(16, 16)]
    (output,) = local.generate([encode(local.plan, *images)], max_tokens=2)
    model.check(images, output.tokens, output.logprobs)


def test_an_image_may_take_a_single_token(with_whole_tower):
    model = with_whole_tower("mistral3")
    local = Local(model.folder)
    images = [picture(5, 3)]
    prompt = encode(local.plan, *images)
    assert prompt.crops[0].length == 1
    (output,) = local.generate([prompt], max_tokens=2)

    # transformers fails on such an image alone, so it judges the first of two.
    inputs = model.inputs([*images, *images])
    with torch.inference_mode():
        expected = model.model.get_image_features(inputs["pixel_values"], inputs["image_sizes"]).pooler_output[0]
        (embeddings,) = local.runner.tower._encoder.encode(prompt.crops[0], lambda: None)
    assert len(output.tokens) == 2
    assert (embeddings - expected).norm() < 1e-4 * expected.norm()


@each_family("qwen3_vl", among=ONE_OF_EACH_TOWER)
def test_the_costliest_image_shows_progress_within_a_layer(with_whole_tower, name, monkeypatch):
    local = Local(with_whole_tower(name).folder)  # the kernels write to its page of progress, so it must live
    tower = local.runner.tower

    def reports():
        made = []
        with torch.inference_mode():
            assert len(tower.embed([tower.blank()], lambda: made.append(1)).embeddings) == 1
        return len(made)

    whole = reports()
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 8)
    assert whole >= 2
    assert reports() > 4 * whole


def test_matrices_are_not_widened(with_whole_tower):
    features = Local(with_whole_tower("gemma3").folder).runner.tower._encoder._features
    weights = features.model.state_dict()
    assert {weights[each].dtype for each in features.matrix_names()} == {torch.bfloat16}


@each_family(among=["qwen3_vl", "gemma4_e4b"])
def test_bfloat16_gives_nearly_the_same_embeddings(with_whole_tower, name):
    def embeddings(dtype):
        local = Local(with_whole_tower(name).folder, {"shards.backend": "sdpa", "model.dtype": dtype})
        (crop,) = encode(local.plan, picture(50, 40)).crops
        with torch.inference_mode():
            return local.runner.tower._encoder.encode(crop, lambda: None).float()

    exact = embeddings("float32")
    assert (embeddings("bfloat16") - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize(
    ("name", "renames"),
    [
        pytest.param("qwen2_5_vl", {"visual.": "model.visual."}, marks=pytest.mark.long),
        ("qwen3_vl", {"model.visual.": "model.language_model.visual."}),
        ("gemma3", {"vision_tower.": "model.vision_tower.vision_model.", "multi_modal": "model.multi_modal"}),
    ],
)
def test_other_names_for_the_towers_tensors(with_whole_tower, tmp_path, name, renames):
    from safetensors.torch import load_file, save_file

    model = with_whole_tower(name)
    path = checkpoints.copy(model.folder, tmp_path) / "model.safetensors"
    tensors = load_file(model.folder / path.name)
    for old, new in renames.items():
        moved = [key for key in tensors if key.startswith(old)]
        assert moved
        for key in moved:
            tensors[new + key.removeprefix(old).removeprefix("vision_model.")] = tensors.pop(key)
    save_file(tensors, path)
    assert_matches(model, Local(tmp_path))
