"""Real models whose window pages or states run out, on the CPU and on the stand-in for a GPU."""

import functools

import pytest
import torch

from shard.architecture import cache_layout
from shard.batch import Batch
from shard.runner.runner import Runner
from shard_kernels.page_table import Span
from tests.support import checkpoints, oracle
from tests.support.families import tiny
from tests.support.hardware import machine
from tests.support.local import Local
from tests.support.ranks import Threads, local_ranks

SAMPLED = {"temperature": 1.2, "seed": 5, "max_tokens": 40}
ON_A_GPU = {
    "model.dtype": "float16",
    "model.max_context": 1024,
    "shards.cache_tokens": 8192,
    "shards.max_batch_size": 6,
    "shards.max_step_tokens": 300,
}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return functools.cache(lambda name: tiny.make(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def few_windows_and_states(monkeypatch):
    monkeypatch.setattr(cache_layout, "_LONGEST_WHOLE_CROP", 0)
    monkeypatch.setattr(cache_layout, "_FEWEST_SEQUENCES", 1)
    monkeypatch.setattr(cache_layout.CacheLayout, "_states", lambda layout, _: 3 if layout.bytes_per_state else 0)


@pytest.fixture
def on_a_gpu(stream):
    return lambda folder: Local(folder, ON_A_GPU, machine("A100", triton=False))


@pytest.mark.parametrize("name", ["gemma3", pytest.param("qwen3_5", marks=pytest.mark.long)])
def test_a_stream_is_the_same_bits_when_they_are_scarce(family, name, request):
    prompts = oracle.random_prompts([100, 70, 60, 3, 5, 9])
    prompts.insert(1, prompts[0])
    expected = Local(family(name)).generate(prompts, **SAMPLED)

    request.getfixturevalue("few_windows_and_states")
    cramped = Local(family(name), {"shards.cache_tokens": 256, "shards.max_step_tokens": 23})
    size = cramped.runner.size
    assert size.window_pages < size.pages or size.states == 3
    assert cramped.generate(prompts, **SAMPLED) == expected
    assert cramped.totals["preemptions"]

    cramped.generate(prompts[:1], **SAMPLED)
    cramped.totals.clear()
    (resumed,) = cramped.generate(prompts[:1], expected[0].tokens[:35], **SAMPLED)
    assert (resumed.logprobs, cramped.totals["reused"]) == (expected[0].logprobs[35:], 128)


@pytest.mark.long
def test_ranks_with_uneven_shares_allocate_the_same_slots(family, monkeypatch):
    monkeypatch.setattr(Threads, "minimum", lambda group, value: int(min(group._exchange(torch.tensor(value)))))
    runners = [each.runner for each in local_ranks(family("qwen3_5"), 2, monkeypatch, {"shards.cache_tokens": 4096})]
    on_their_own = [runner.layout.size_for(4096) for runner in runners]
    assert on_their_own[0] != on_their_own[1]
    assert [runner.size for runner in runners] == [min(on_their_own)] * 2


@pytest.mark.long
def test_a_model_in_which_every_layer_slides(tmp_path):
    folder = checkpoints.make(tmp_path, "mistral", sliding_window=20)
    local = Local(folder, {"shards.cache_tokens": 4096, "shards.max_batch_size": 2})
    (prompt,) = oracle.random_prompts([2000])
    assert local.runner.size.window_pages * 16 < len(prompt)
    for _ in range(2):
        (output,) = local.generate([prompt])
        oracle.assert_greedy(folder, prompt, output.tokens, output.logprobs)
    assert local.totals["reused"] == 1984


@pytest.mark.parametrize("name", [pytest.param("gemma3", marks=pytest.mark.long), "qwen3_5"])
def test_overlapped_and_replayed_steps_give_the_right_tokens(family, on_a_gpu, monkeypatch, name):
    local = on_a_gpu(family(name))
    assert local.runner.window_table or local.runner.size.states
    eager_batches = []
    run = Runner.run_eagerly
    monkeypatch.setattr(Runner, "run_eagerly", lambda *each: (eager_batches.append(each[2]), run(*each))[1])
    prompts = oracle.random_prompts([250, 3, 520])
    for _ in range(2):
        for prompt, output in zip(prompts, local.generate(prompts, max_tokens=20), strict=True):
            oracle.assert_greedy(family(name), prompt, output.tokens, output.logprobs, tolerance=0.1, tie=0.1)
    assert local.totals["reused"] >= 512
    assert all(max(batch.lengths) > 1 for batch in eager_batches)


@pytest.mark.long
def test_a_padded_replay_turns_its_rows_by_their_rotary_positions(on_a_gpu, with_whole_tower):
    local = on_a_gpu(with_whole_tower("qwen3_5").folder)
    prompts = Batch.of(range(3, 93), [Span(0, 30, [page]) for page in range(3)], [])
    plain = Batch.of([5, 6, 7], [Span(30, 1, [page]) for page in range(3)], range(3))
    behind = plain._replace(rotary_positions=[30, 9, 20] * 3)

    def logits_of(batch):
        local.run(prompts)
        return local.run(batch)

    assert local.runner.graphs.covers(behind)
    replayed = logits_of(behind)
    local.runner.graphs = None
    assert torch.allclose(replayed, logits_of(behind), atol=0.02)
    assert ((replayed - logits_of(plain)).abs().amax(dim=1) > 0.05).tolist() == [False, True, True]
