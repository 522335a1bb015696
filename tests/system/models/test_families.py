"""Models with experts, recurrence, latents or uneven layers in real servers."""

import pytest

from tests.support import checkpoints, oracle
from tests.support.families import tiny
from tests.support.streams import GATE, assert_same_through_a_kill


@pytest.mark.parametrize("name", tiny.cases("qwen3_5_moe"))
def test_a_sampled_stream_is_the_same_through_a_kill(launch, tmp_path, name):
    server = launch(model=tiny.make(tmp_path, name), fault=GATE, forked=True)
    assert_same_through_a_kill(server, prompt=oracle.random_prompts([60])[0])


@pytest.mark.long
@pytest.mark.parametrize("name", ["gemma4_e4b", "gemma4_26b", "qwen3_5_moe", "deepseek_v3"])
def test_two_ranks_match_transformers_before_and_after_a_kill(launch, tmp_path, name):
    folder = tiny.make(tmp_path, name)
    server = launch({**oracle.UNROUNDED, "shards.tensor_parallel": 2}, model=folder, fault=GATE, forked=True)
    prompts = oracle.random_prompts([5, 300, 40])
    oracle.assert_served(server, folder, prompts, 8)
    oracle.assert_served(server, folder, prompts, 8)  # from the prefix cache
    assert_same_through_a_kill(server, rank=1, prompt=prompts[2])
    oracle.assert_served(server, folder, prompts, 8)


@pytest.mark.long
def test_real_granite_answers_as_transformers_does(launch):
    folder = checkpoints.download("ibm-granite/granite-4.0-350m")
    server = launch(oracle.UNROUNDED, model=folder)
    oracle.assert_served(server, folder, oracle.text_prompts(folder, [60]), 8)
    question = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
    answer = server.http.post(f"{server.url}/v1/chat/completions", json=question | {"max_tokens": 20}).json()
    assert "Paris" in answer["choices"][0]["message"]["content"]
