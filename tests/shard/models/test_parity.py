"""The real model against transformers in fp32, on every back end that runs on a CPU."""

import re
import shutil

import pytest
from safetensors.torch import load_file, save_file

from shard_kernels.selection import Target, select
from tests.support import checkpoints, oracle
from tests.support.local import Local

BACKENDS, _ = select(Target("cpu", cpu_builds=["baseline"]))
LENGTHS = [1000, 9, *range(20, 34)]
FIRST_LAYERS = 2


@pytest.fixture(scope="module")
def first_layers(smol, tmp_path_factory):
    """The real model cut short. Its shapes and weights are real, and it needs a tenth of the arithmetic."""
    folder = tmp_path_factory.mktemp("first layers")
    for path in smol.glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    checkpoints.edit_json(folder / "config.json", num_hidden_layers=FIRST_LAYERS)
    kept = {}
    for name, tensor in load_file(smol / "model.safetensors").items():
        layer = re.search(r"layers\.(\d+)", name)
        if not layer or int(layer[1]) < FIRST_LAYERS:
            kept[name] = tensor
    save_file(kept, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


@pytest.fixture(scope="module", params=["first_layers", pytest.param("smol", marks=pytest.mark.long)])
def folder(request):
    return request.getfixturevalue(request.param)


def check(local, folder, prompts, tokens):
    for prompt, output in zip(prompts, local.generate(prompts, max_tokens=tokens), strict=True):
        assert len(output.tokens) == tokens
        oracle.assert_greedy(folder, prompt, output.tokens, output.logprobs)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_whole_model(smol, backend):
    check(Local(smol, {"shards.backend": backend}), smol, oracle.text_prompts(smol, [9, 30]), 8)


@pytest.mark.parametrize("backend", BACKENDS)
def test_alone_and_among_sixteen(folder, backend):
    settings = {"shards.backend": backend}
    prompts = oracle.text_prompts(folder, LENGTHS)
    local = Local(folder, settings)
    for prompt in prompts[:2]:
        check(local, folder, [prompt], 12)
    check(Local(folder, settings), folder, prompts, 12)


@pytest.mark.parametrize("backend", BACKENDS)
def test_with_a_cache_that_forces_preemption(folder, backend):
    local = Local(folder, {"shards.backend": backend, "shards.cache_tokens": 192})
    check(local, folder, oracle.text_prompts(folder, [14, 15, 16, 30]), 48)
    assert local.totals["preemptions"] > 0


def test_a_long_prompt_is_preempted_and_computed_again(tiny):
    local = Local(tiny, {"shards.cache_tokens": 1300})
    check(local, tiny, oracle.random_prompts([20, 1000]), 200)
    assert local.totals["preemptions"] > 0
